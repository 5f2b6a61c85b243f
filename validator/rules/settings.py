"""Rules for what a loader makes of a model's settings."""

from validator.report import Rule, Severity

REQUIRED_KEY_MISSING = Rule(
    "required_key_missing",
    Severity.ERROR,
    "The GGUF file lacks a key that llama.cpp needs for its architecture.",
    "llama.cpp has no default for it, and refuses the file.",
    "Convert the model again with a current converter. Check any script that rewrites the file's keys.",
)
KEY_REFUSED = Rule(
    "key_refused",
    Severity.ERROR,
    "A key of the GGUF file has a type or a value that llama.cpp refuses.",
    "llama.cpp converts no type, wants one item for each layer in a list, and stops at values that contradict "
    "each other, such as more experts used than there are.",
    "Convert the model again with a current converter. Check any script that rewrites the file's keys.",
)
REQUIRED_TENSOR_MISSING = Rule(
    "required_tensor_missing",
    Severity.ERROR,
    "The GGUF file lacks a tensor that llama.cpp needs for its architecture and keys.",
    "llama.cpp works out from the keys which tensors the network has, and refuses the file if one is absent.",
    "Convert the model again, with the config.json that belongs to these weights.",
)
TENSOR_NOT_LOADED = Rule(
    "tensor_not_loaded",
    Severity.WARNING,
    "The GGUF file has a tensor for which llama.cpp has no place.",
    "llama.cpp refuses a file unless it uses every tensor. This is only a warning, since a later version or another "
    "runtime may know the tensor.",
    "Try the file in the runtime that it is meant for. A vision tower belongs in an mmproj file of its own.",
)
LOADER_VERSIONS_DISAGREE = Rule(
    "loader_versions_disagree",
    Severity.WARNING,
    "Versions of the loader read the model differently.",
    "It works for users of one version, and is refused or computes something else for users of the other.",
    "Write the setting out in the way that both read, or say on the model card which version it needs.",
)
SETTING_NOT_ACCOUNTED_FOR = Rule(
    "setting_not_accounted_for",
    Severity.WARNING,
    "A setting may matter, and it is not known whether it agrees with the source.",
    "Either a GGUF key cannot be traced to config.json, or only one side has a setting whose default is not known, "
    "or llama.cpp computes the architecture otherwise than transformers does, or the model brings other code than its "
    "source. The run is `partial`.",
    "Compare the setting yourself. For a GGUF file, a float GGUF as the source has every key compared.",
)
CLASSIFIER_INCOMPLETE = Rule(
    "classifier_incomplete",
    Severity.ERROR,
    "A classifier or reranker has lost a layer of its head.",
    "llama.cpp applies whichever of `cls` and `cls.output` the file has, so it still gives scores, but not the "
    "model's. Its converter drops the pooler through which a BERT classifier reads.",
    "Store the checkpoint's `pooler.dense` as `cls.weight` and `cls.bias`, and its classifier as `cls.output`.",
)
