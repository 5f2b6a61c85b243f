"""The facts of the `outputs` step."""

from __future__ import annotations

from collections.abc import Mapping

from validator.report.facts.record import Facts, Record, nullable, record


@record
class OutputDetail(Record):
    index: int = 0
    name: str = ""
    shape: tuple[int, ...] = ()
    is_close: bool = False
    max_diff: float | None = nullable()
    mean_diff: float | None = nullable()
    sqnr_db: float | None = nullable()
    cosine: float | None = nullable()
    top1_agreement: float | None = nullable()
    twin_sqnr_db: float | None = nullable()
    weights_sqnr_db: float | None = nullable()
    activations_sqnr_db: float | None = nullable()
    unexplained_sqnr_db: float | None = nullable()
    optimized_sqnr_db: float | None = nullable()
    spectrum_sqnr_db: float | None = None
    """For a waveform, which is judged by the magnitudes of its spectrum."""


@record
class Exclusion(Record):
    """A node to leave in float, and what to expect once it and all before it are."""

    node: str = ""
    sqnr_db: float | None = nullable()
    cosine: float | None = None
    size_bytes: int = 0


@record
class OutputsFacts(Facts):
    is_valid: bool = False
    max_diff: float | None = nullable()
    mean_diff: float | None = nullable()
    num_outputs: int = 0
    output_details: tuple[OutputDetail, ...] = ()
    error_message: str | None = nullable()

    # Once both models have run. Each figure is that of the worst output.
    inputs: str | None = None
    """`given` or `generated`."""
    num_samples: int | None = None
    sqnr_db: float | None = nullable(beside="inputs")
    cosine: float | None = nullable(beside="inputs")
    top1_agreement: float | None = nullable(beside="inputs")
    twin_sqnr_db: float | None = nullable(beside="inputs")
    caveats: tuple[str, ...] | None = None
    fusions: Mapping[str, int] | None = None
    onnxruntime: str | None = None

    # For a language model.
    kl_divergence: float | None = None
    """The mean of KL(source, quantized), in nats a token."""
    kl_standard_error: float | None = None
    runtime_kl_divergence: float | None = None
    """For GGUF: the part that the rounding of the weights does not explain."""
    perplexity_ratio: float | None = None
    """The quantized model's perplexity over the source's."""
    num_positions: int | None = None
    """How many next-token distributions were compared."""
    tokens_digest: str | None = None
    """Two KL divergences can be compared if this is the same."""
    first_departing_layer: str | None = None
    """The first block that adds far more error than the others do."""
    runners: Mapping[str, str] | None = None
    """The version of each program that ran a model, onnxruntime aside."""

    nodes_to_exclude: tuple[Exclusion, ...] | None = None
    """With `--advise`, best first."""
