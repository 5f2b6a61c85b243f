"""What to check and how, as plain values. Reading them from flags and files happens elsewhere."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from validator.report import Finding, Severity


@dataclass(frozen=True)
class QuantConfig:
    """What the quantizer was told to leave alone."""

    exclude: tuple[str, ...] = ()
    nodes_to_exclude: tuple[str, ...] = ()
    op_types_to_quantize: tuple[str, ...] = ()
    max_samples: int = 200
    random_seed: int | None = None

    @property
    def has_rules(self) -> bool:
        return bool(self.exclude or self.nodes_to_exclude or self.op_types_to_quantize)


@dataclass(frozen=True)
class Override:
    """Another severity for a rule's findings on the subjects that match; None turns them off."""

    rule: str
    severity: Severity | None
    subjects: tuple[str, ...] = ("*",)


@dataclass(frozen=True)
class RunSettings:
    """Settings of the `outputs` step."""

    enabled: bool = False
    inputs: Path | None = None
    rtol: float | None = None
    atol: float | None = None
    min_sqnr: float | None = None
    min_cosine: float | None = None
    max_kl: float | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    advise: bool = False
    """Measure what each quantized site costs, and rank the nodes to leave in float."""
    advise_seconds: float = 120
    timeout_seconds: float = 600
    memory_mib: int | None = None
    custom_op_library: Path | None = None
    """Native code: set from a flag or an Action input only, never from a file."""
    llama_cpp: Path | None = None
    """The folder of llama.cpp's programs, which are native code too. None seeks them on PATH."""

    def output_bounds(self) -> list[str]:
        """Name the bounds that the user set on the outputs."""
        on_values = {"rtol": self.rtol, "atol": self.atol, "min-sqnr": self.min_sqnr, "min-cosine": self.min_cosine}
        return _given({**on_values, "max-kl": self.max_kl})


@dataclass(frozen=True)
class Settings:
    quant_config: QuantConfig = QuantConfig()
    source_model_dir: Path | None = None
    quantized_model_dir: Path | None = None
    ignore: tuple[str, ...] = ()
    overrides: tuple[Override, ...] = ()
    """The last one that matches a finding wins."""
    strict: bool = False
    min_verified_fraction: float | None = None
    min_weight_sqnr: float | None = None
    targets: tuple[str, ...] = ()
    """The runtimes that the model must suit."""
    tensor_parallel: int = 1
    """The number of GPUs among which a server divides each layer."""
    tensor_shard: tuple[int, int] | None = None
    """Judge only part I of N of the weights, counted from 1, so that several runners can share one model."""
    run: RunSettings = field(default_factory=RunSettings)
    libggml: Path | None = None
    """Native code: set from a flag or an Action input only, never from a file."""
    imatrix: Path | None = None
    workspace: Path = Path()
    """Symlinks may lead anywhere inside this folder."""
    extra_excluded_domains: tuple[str, ...] = ()
    max_examples: int = 50
    max_hash_bytes: int | None = None

    def weight_bounds(self) -> list[str]:
        """Name the bounds that the user set on the weights. A least share of 0 demands nothing."""
        fraction = self.min_verified_fraction or None
        return _given({"min-verified-fraction": fraction, "min-weight-sqnr": self.min_weight_sqnr})


def _given(bounds: Mapping[str, float | None]) -> list[str]:
    return [f"{key} = {value:g}" for key, value in bounds.items() if value is not None]


@dataclass(frozen=True)
class Pair:
    quantized: Path
    source: Path | None = None
    settings: Settings = field(default_factory=Settings)
    claimed: bool = True
    """Somebody called this model quantized, or it has a source. If not, a float model gets `integrity` only."""
    reason: str = ""
    """Why this source was chosen, or why there is none."""
    named_quantized: bool = False
    """Its own name says so, or its folder's. Only then is a float conversion of a checkpoint at fault."""
    source_was_named: bool = False
    """The user named a source for this model, so ending up without one is an error."""
    source_hint: str | None = None
    """How to get a source, where the model says what it was made from."""
    found_by_content: bool = False
    optional_steps: frozenset[str] = frozenset()
    """Steps that may find a fault, but whose undone work does not make the run `partial`."""
    ships_adapter: bool = False
    """A LoRA file lies beside the model, which may therefore be the base of its source's adapter."""
    unavailable: str | None = None
    """Why the model is not even opened: it is a folder that cannot be listed, or a file that DVC has not fetched."""
    findings: tuple[Finding, ...] = ()
    """What came up while the pair was chosen."""
