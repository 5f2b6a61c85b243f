"""Rules about the source, and about other work that was asked for and not done."""

from validator.report import Rule, Severity

SOURCE_NOT_FOUND = Rule(
    "source_not_found",
    Severity.WARNING,
    "A quantized model has no source, so its weights were not checked.",
    "Most faults of a quantized model show only beside the float model that it was made from. Without one, the status "
    "is `partial`. This is an error if a source was named that does not cover the model, or if "
    "`min-verified-fraction` or `min-weight-sqnr` is set.",
    "Name the float model or checkpoint with --source or in quantvet.toml. To accept a model without one, set "
    'source_not_found = "off" under [rules].',
)
SOURCE_NOT_USED = Rule(
    "source_not_used",
    Severity.WARNING,
    "A source was found for the model, but it may not be the one that was meant.",
    "Either one source was named for several models, and this model is of a format that it cannot be compared with, "
    "or a context file names no source under a key that quantvet knows.",
    "Give each model its own `source` in quantvet.toml, or check them in separate calls.",
)
SOURCE_IS_THE_MODEL = Rule(
    "source_is_the_model",
    Severity.WARNING,
    "A quantized model was compared with itself, or with a copy.",
    "Every weight then agrees, however damaged it is, so the status is `partial`. This is an error if "
    "`min-verified-fraction` or `min-weight-sqnr` is set.",
    "Name the float model or checkpoint as the source.",
)
BOUND_NOT_TESTED = Rule(
    "bound_not_tested",
    Severity.WARNING,
    "A bound was set, and the step that tests it did not run.",
    "A bound that was never tested is not met. This is a warning if the step is turned off or does not apply to the "
    "format, and an error if it should have run and could not.",
    "Let the step run, or set the bound in the [[models]] tables of only the models that it can be tested on.",
)
PROJECTOR_MISSING = Rule(
    "projector_missing",
    Severity.WARNING,
    "The checkpoint is multimodal, and the GGUF release has no mmproj file.",
    "llama.cpp's converter leaves the vision and audio towers out of the model's file without a word. The model then "
    "takes text only. For a file that was named by itself, this is a note.",
    "Run convert_hf_to_gguf.py again with --mmproj, and publish that file beside the model. If the release is meant "
    'for text only, set projector_missing = "off" under [rules].',
)
PATH_NOT_CHECKED = Rule(
    "path_not_checked",
    Severity.WARNING,
    "A path that may hold a model was left out.",
    "A folder cannot be listed, DVC tracks a model that was not pulled, or a model is in a format that quantvet cannot "
    "read. It is only a note for such a model if nothing calls it quantized, and for a file that a shell's `*` brought "
    "along with models.",
    "Make it readable or fetch it, or list it under `skip` in quantvet.toml.",
)
