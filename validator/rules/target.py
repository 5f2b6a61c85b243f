"""Rules of the `target` step."""

from validator.report import Rule, Severity

TARGET_REFUSES = Rule(
    "target_refuses",
    Severity.ERROR,
    "A runtime that was named with `--target` does not load or run this model.",
    "The model may be a faithful quantization, but it uses an operator, a type or a layout that the runtime lacks. The "
    "finding names the limit and the versions that it is known for; `quantvet targets NAME` gives its source.",
    "Quantize again with the option that the finding's hint gives.",
)
TARGET_COMPUTES_WRONGLY = Rule(
    "target_computes_wrongly",
    Severity.ERROR,
    "A runtime that was named with `--target` loads this model, and computes with other weights than it holds.",
    "The runtime takes something for granted that the format does not demand, such as one global scale for the layers "
    "that it fuses. It logs a warning at most.",
    "Quantize again with the option that the finding's hint gives.",
)
TARGET_FALLS_BACK = Rule(
    "target_falls_back",
    Severity.ERROR,
    "An accelerator that was named with `--target` hands part of this model to the CPU.",
    "onnxruntime runs what a provider cannot take on the CPU, without a word. The model then works, but slowly, with "
    "a copy at each crossing.",
    "Quantize again with the option that the finding's hint gives, or lower this rule if the fallback is acceptable.",
)
TARGET_DOUBTFUL = Rule(
    "target_doubtful",
    Severity.WARNING,
    "The model may be slow on a named runtime, or may not run on some of its versions or devices.",
    "The runtime's documents say so, or its users do, but no refusal is shown.",
    "Try the model on the device, or quantize again with the option that the finding's hint gives.",
)
