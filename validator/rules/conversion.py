"""Rules for a model that is checked against the checkpoint that it was converted from."""

from validator.report import Rule, Severity

HYPERPARAMETER_CHANGED = Rule(
    "hyperparameter_changed",
    Severity.ERROR,
    "The model was built with another setting than the checkpoint's config.json has.",
    "Head counts, epsilons, windows and rotary settings are in no weight. With one wrong, the model loads, runs and "
    "answers worse. For an architecture whose converter is not known, a difference is a warning.",
    "Convert again from the checkpoint as it is now, with a current converter.",
)
ROTARY_TABLE_WRONG = Rule(
    "rotary_table_wrong",
    Severity.ERROR,
    "The rotary frequencies in the model are not those that config.json gives.",
    "The converter computes them from `rope_theta` and `rope_scaling`. If it misreads or ignores one of these, "
    "attention sees wrong distances, and answers get worse as the text gets longer.",
    "Convert again with a version of the converter that knows this model's `rope_scaling`.",
)
ARCHITECTURE_UNKNOWN = Rule(
    "architecture_unknown",
    Severity.WARNING,
    "It is not known what the converter should do to this architecture's tensors.",
    "A tensor counts as verified if it matches the checkpoint's as it is, or after any transform that converters "
    "use. Whether this architecture needs that transform is not checked, and a tensor that matches nothing is "
    "unverified, unless no converter could have made it.",
    "To check the quantization in full, name a float GGUF of the model as the source.",
)
ADAPTER_SCALE_WRONG = Rule(
    "adapter_scale_wrong",
    Severity.ERROR,
    "llama.cpp applies a LoRA file at another strength than PEFT applies its source.",
    "llama.cpp multiplies each change by one alpha over the change's rank. Its converter copies `lora_alpha` and "
    "passes over `use_rslora` and `alpha_pattern`, so an rsLoRA adapter of rank 16 has a quarter of its strength.",
    "Set `adapter.lora.alpha` as the finding says. If the layers need different values, merge the adapter instead.",
)
WEIGHT_NOT_IN_CHECKPOINT = Rule(
    "weight_not_in_checkpoint",
    Severity.ERROR,
    "The model applies a trained layer or a bias that the checkpoint does not have.",
    "transformers fills a head that the checkpoint lacks with random values, and only prints a warning. An export of "
    "that model runs, and its answers mean nothing.",
    "Export with the task that the checkpoint was trained for, or name the fine-tuned checkpoint as the source.",
)
WEIGHT_MISPLACED = Rule(
    "weight_misplaced",
    Severity.ERROR,
    "A layer holds a weight that belongs to another layer of the checkpoint, or adds its bias twice.",
    "Every value of the checkpoint is present, but the layers do not come in the checkpoint's order.",
    "Export again from the checkpoint. Look at any script that renames, sorts or merges its tensors.",
)
PART_OF_CHECKPOINT = Rule(
    "part_of_checkpoint",
    Severity.NOTE,
    "The model holds only some of the checkpoint's towers.",
    "Exporters write an encoder and a decoder, or a text and a vision model, to separate files. The verified share "
    "is that of the towers in this file.",
    "Check the other files too.",
)
