"""Every option, declared once. Its flag, its key in quantvet.toml and its Action input all come from here.

To add one, give it a field below and, if it tunes a check, a field of `Settings`. A test then shows what action.yml
and the manual lack.
"""

import math
from dataclasses import dataclass, fields
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args


class Kind(Enum):
    """What an option's value is, which says how a command line, a config file and a workflow spell it."""

    SWITCH = auto()
    NUMBER = auto()
    WHOLE_NUMBER = auto()
    TEXT = auto()
    CHOICE = auto()
    PATH = auto()
    PATHS = auto()
    GLOBS = auto()
    PART = auto()
    """Part I of N, written I/N."""
    TARGETS = auto()
    RULE_IDS = auto()
    QUANT_CONFIG = auto()
    SEVERITIES = auto()
    AXIS_SIZES = auto()


LISTS = (Kind.PATHS, Kind.GLOBS, Kind.TARGETS, Kind.RULE_IDS)


class Option(NamedTuple):
    kind: Kind
    help: str
    """Shown by `--help` and in action.yml."""
    flag: str | None = None
    metavar: str | None = None
    key: str | None = None
    """In quantvet.toml. `run.inputs` is the key `inputs` of the table `run`."""
    input: str | None = None
    """Of the Action."""
    setting: str | None = None
    """The field of `Settings` that takes the value. `run.inputs` is a field of `RunSettings`."""
    choices: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    per_model: bool = False
    """A config file may give it only in a `[[models]]` table."""
    native_code: bool = False
    """It names a library to load, so a file that came with a pull request must never set it."""
    needs_run: bool = False
    """It has no effect unless the models are run."""


# This group and the next three only declare the fields of `Options`, so no methods are compiled for them.
@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Selection:
    """Which pairs to take. Relative paths start at the working directory."""

    paths: Annotated[
        tuple[str, ...],
        Option(
            Kind.PATHS,
            "Quantized models, as files, folders, globs or hf:// addresses. By default those of the config file, "
            "else all that are found.",
            input="quantized-model-path",
        ),
    ] = ()
    source: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "The float model or checkpoint, a folder in which to find it, or an hf:// address. By default from the "
            "config file, else paired by name or by content.",
            flag="--source",
            input="source-model-path",
        ),
    ] = None
    config: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "The config file. By default quantvet.toml, or [tool.quantvet] in pyproject.toml.",
            flag="--config",
            metavar="FILE",
            input="config",
        ),
    ] = None
    contexts: Annotated[
        tuple[str, ...],
        Option(
            Kind.PATHS,
            "Take paths from Quark's session_context.json or run_manifest.yaml.",
            flag="--context",
            metavar="FILE",
        ),
    ] = ()
    paths_are_changes: Annotated[
        bool,
        Option(
            Kind.SWITCH,
            "The PATHs are changed files, as a commit hook passes them: take the pairs that they belong to.",
            flag="--changed",
        ),
    ] = False
    changed_since: Annotated[
        str | None,
        Option(
            Kind.TEXT, "Take only the pairs that changed since this git ref.", flag="--changed-since", metavar="REF"
        ),
    ] = None
    shard: Annotated[
        str | None,
        Option(
            Kind.PART,
            "Take only part I of N of the pairs, written I/N. The parts are of about equal size.",
            flag="--shard",
            input="shard",
        ),
    ] = None
    stream: Annotated[
        bool,
        Option(
            Kind.SWITCH,
            "Read the weights of hf:// models by range and store none. By default only if they would not fit the disk.",
            flag="--stream",
            input="stream",
        ),
    ] = False


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Checking:
    """How to check each pair."""

    quant_config: Annotated[
        str | None,
        Option(
            Kind.QUANT_CONFIG,
            "What the quantizer was told to leave alone, as JSON or the path of a JSON file.",
            flag="--quant-config",
            key="quant-config",
            input="quant-config",
            setting="quant_config",
        ),
    ] = None
    source_model_dir: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "The folder with the source's side files. By default the source's own.",
            flag="--source-model-dir",
            metavar="DIR",
            key="source-model-dir",
            input="source-model-dir",
            setting="source_model_dir",
            per_model=True,
        ),
    ] = None
    quantized_model_dir: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "The folder with the quantized model's side files. By default the model's own.",
            flag="--quantized-model-dir",
            metavar="DIR",
            key="quantized-model-dir",
            input="quantized-model-dir",
            setting="quantized_model_dir",
            per_model=True,
        ),
    ] = None
    ignore: Annotated[
        tuple[str, ...],
        Option(
            Kind.GLOBS,
            "Globs of side files to leave out.",
            flag="--ignore",
            key="ignore",
            input="ignore",
            setting="ignore",
        ),
    ] = ()
    ignore_rules: Annotated[
        tuple[str, ...],
        Option(
            Kind.RULE_IDS, "Ids of rules to turn off.", flag="--ignore-rule", input="ignore-rules", setting="overrides"
        ),
    ] = ()
    rules: Annotated[None, Option(Kind.SEVERITIES, "The severity of each rule.", key="rules", setting="overrides")] = (
        None
    )
    strict: Annotated[
        bool,
        Option(Kind.SWITCH, "Make warnings fail.", flag="--strict", key="strict", input="strict", setting="strict"),
    ] = False
    min_verified_fraction: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "Fail if a smaller share of the source's weight bytes was judged.",
            key="min-verified-fraction",
            setting="min_verified_fraction",
            low=0,
            high=1,
        ),
    ] = None
    min_weight_sqnr: Annotated[
        float | None,
        Option(
            Kind.NUMBER, "Fail if a weight's SQNR is lower, in dB.", key="min-weight-sqnr", setting="min_weight_sqnr"
        ),
    ] = None
    targets: Annotated[
        tuple[str, ...],
        Option(
            Kind.TARGETS,
            "The runtimes that must accept the model. `quantvet targets` lists them.",
            flag="--target",
            key="targets",
            input="targets",
            setting="targets",
        ),
    ] = ()
    tensor_parallel: Annotated[
        int | None,
        Option(
            Kind.WHOLE_NUMBER,
            "The number of GPUs among which vLLM is to divide each layer.",
            key="tensor-parallel",
            setting="tensor_parallel",
            low=1,
            high=1024,
        ),
    ] = None
    tensor_shard: Annotated[
        str | None,
        Option(
            Kind.PART,
            "Judge only part I of N of each model's weights, written I/N, so that several runners share one model.",
            flag="--tensor-shard",
            input="tensor-shard",
            setting="tensor_shard",
        ),
    ] = None
    run: Annotated[
        bool,
        Option(
            Kind.SWITCH,
            "Also run both models and compare their outputs.",
            flag="--run",
            key="run.enabled",
            input="run",
            setting="run.enabled",
        ),
    ] = False
    inputs: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "Inputs to run the models on: an .npz file, a folder of samples, or text with one sample a line. "
            "By default they are generated.",
            flag="--inputs",
            key="run.inputs",
            input="sample-inputs",
            setting="run.inputs",
        ),
    ] = None
    rtol: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "The relative tolerance for outputs.",
            flag="--rtol",
            key="run.rtol",
            input="rtol",
            setting="run.rtol",
            low=0,
            needs_run=True,
        ),
    ] = None
    atol: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "The absolute tolerance for outputs.",
            flag="--atol",
            key="run.atol",
            input="atol",
            setting="run.atol",
            low=0,
            needs_run=True,
        ),
    ] = None
    min_sqnr: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "The lowest signal to noise ratio that an output may have, in dB.",
            flag="--min-sqnr",
            metavar="DB",
            key="run.min-sqnr",
            input="min-sqnr",
            setting="run.min_sqnr",
            needs_run=True,
        ),
    ] = None
    min_cosine: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "The lowest cosine similarity that an output may have.",
            flag="--min-cosine",
            key="run.min-cosine",
            input="min-cosine",
            setting="run.min_cosine",
            low=-1,
            high=1,
            needs_run=True,
        ),
    ] = None
    max_kl: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "For a language model, the largest KL divergence from its source, in nats a token.",
            flag="--max-kl",
            metavar="NATS",
            key="run.max-kl",
            input="max-kl",
            setting="run.max_kl",
            low=0,
            needs_run=True,
        ),
    ] = None
    advise: Annotated[
        bool,
        Option(
            Kind.SWITCH,
            "When the models are run, also rank the nodes that are best left in float.",
            flag="--advise",
            key="run.advise",
            input="advise",
            setting="run.advise",
            needs_run=True,
        ),
    ] = False
    advise_seconds: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "The time that ranking the nodes may take, in seconds. By default 120.",
            flag="--advise-seconds",
            key="run.advise-seconds",
            input="advise-seconds",
            setting="run.advise_seconds",
            low=1,
            high=86_400,
        ),
    ] = None
    dims: Annotated[
        None,
        Option(Kind.AXIS_SIZES, "Sizes of dynamic axes, for generated inputs.", key="run.dims", setting="run.dims"),
    ] = None
    timeout_seconds: Annotated[
        float | None,
        Option(
            Kind.NUMBER,
            "The time that running a model may take.",
            key="run.timeout-seconds",
            setting="run.timeout_seconds",
            low=1,
            high=86_400,
        ),
    ] = None
    memory_mib: Annotated[
        int | None,
        Option(
            Kind.WHOLE_NUMBER,
            "The memory that running a model may take.",
            key="run.memory-mib",
            setting="run.memory_mib",
            low=1,
            high=2**30,
        ),
    ] = None
    custom_op_library: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "A library of custom operators for onnxruntime. It is native code, so never take it from a fork.",
            flag="--custom-op-library",
            input="custom-op-library",
            setting="run.custom_op_library",
            native_code=True,
        ),
    ] = None
    llama_cpp: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "The folder of llama.cpp's programs, which run GGUF models. By default they are sought on PATH. They are "
            "native code, so never take them from a fork.",
            flag="--llama-cpp",
            metavar="DIR",
            input="llama-cpp",
            setting="run.llama_cpp",
            native_code=True,
        ),
    ] = None
    libggml: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "llama.cpp's ggml library, as the reference encoder for GGUF. It is native code, so never take it from "
            "a fork.",
            flag="--libggml",
            input="libggml",
            setting="libggml",
            native_code=True,
        ),
    ] = None
    imatrix: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "The importance matrix that the GGUF model was quantized with.",
            flag="--imatrix",
            metavar="FILE",
            key="imatrix",
            input="imatrix",
            setting="imatrix",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Comparing:
    """What to set the report beside."""

    baseline: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "A JSON report of the base branch to compare with.",
            flag="--baseline",
            metavar="REPORT",
            input="baseline",
        ),
    ] = None
    fail_on: Annotated[
        str,
        Option(
            Kind.CHOICE,
            "Fail on `any` error, or only on those that are `new` since the baseline.",
            flag="--fail-on",
            input="fail-on",
            choices=("any", "new"),
        ),
    ] = "any"


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Recording:
    """What to write beside the report."""

    receipt: Annotated[
        str | None,
        Option(
            Kind.PATH,
            "Write a receipt here, an unsigned in-toto Statement of the files and the verdict, for `quantvet verify`.",
            flag="--receipt",
            metavar="FILE",
            input="receipt",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Commenting:
    """The pull request comment."""

    comment: Annotated[
        str,
        Option(
            Kind.CHOICE,
            "When to start a pull request comment, one of `always`, `failure` and `never`.",
            flag="--comment",
            input="comment",
            choices=("always", "failure", "never"),
        ),
    ] = "always"
    comment_key: Annotated[
        str,
        Option(
            Kind.TEXT,
            "Keeps the comments of several jobs apart.",
            flag="--comment-key",
            metavar="KEY",
            input="comment-key",
        ),
    ] = ""


@dataclass(frozen=True, kw_only=True)
class Options(Selection, Checking, Comparing, Recording):
    """All that a check was asked, as it was typed."""

    paths_are_quantized: bool = False
    """A file among `paths` was called quantized by whoever named it, as no shell has expanded them."""
    changed: tuple[str, ...] | None = None
    """Check only the pairs that these files, present or deleted, belong to. None checks all."""
    workspace: Path = Path()

    @property
    def selects_changes(self) -> bool:
        return self.paths_are_changes or self.changed_since is not None or self.changed is not None


class Declared(NamedTuple):
    """An option with the name and the default of its field."""

    name: str
    default: Any
    option: Option


def declared_in(group: type) -> list[Declared]:
    """List the options among the fields of a dataclass."""
    return [
        Declared(field.name, field.default, note)
        for field in fields(group)
        for note in get_args(field.type)
        if isinstance(note, Option)
    ]
