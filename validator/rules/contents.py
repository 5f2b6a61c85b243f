"""Rules for what one file can show about itself, without a source."""

from validator.report import Rule, Severity

WEIGHTS_CONSTANT = Rule(
    "weights_constant",
    Severity.ERROR,
    "Weight matrices are all zero, or hold one value throughout.",
    "Such a matrix has learned nothing: it was never written, or was overwritten. This is an error if such matrices "
    "hold most of the model's weights, and otherwise a warning, since a whole layer can be pruned or start at zero. "
    "Biases, norms, sparse matrices and the zero half of a fresh LoRA adapter are not reported. With a source, only "
    "the error is, and the `weights` step judges each matrix.",
    "Copy or download the file again, and check that the quantizer loaded the checkpoint's weights.",
)
DECLARED_SIZE_MISMATCH = Rule(
    "declared_size_mismatch",
    Severity.ERROR,
    "A layer count, head count, width or vocabulary size contradicts the tensors.",
    "Runtimes build the network from the declared sizes and then load the tensors into it. They refuse the model if a "
    "tensor is missing or has another shape, and may leave further layers out in silence.",
    "Convert the model again, with the config.json that belongs to these weights.",
)
TOKEN_ID_OUT_OF_RANGE = Rule(
    "token_id_out_of_range",
    Severity.ERROR,
    "A special token's id lies outside the vocabulary.",
    "The model can neither read nor produce that token. With such an end-of-sequence id, generation never stops.",
    "Correct the id in the checkpoint's config and tokenizer files, then convert the model again.",
)
NAME_CONTRADICTS_CONTENTS = Rule(
    "name_contradicts_contents",
    Severity.WARNING,
    "The file's name says one scheme, and its weights are stored in another.",
    "Loaders such as transformers.js and people alike pick a variant by its name. They get a model of another size, "
    "speed and quality than they asked for, or one that their runtime cannot run.",
    "Rename the file, or check that the script wrote each variant to the right path.",
)
