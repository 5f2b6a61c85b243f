"""Rules of the `weights` step."""

from validator.report import Rule, Severity

WEIGHT_MISMATCH = Rule(
    "weight_mismatch",
    Severity.ERROR,
    "A decoded weight is not a quantization of its source weight.",
    "The model loads and runs, but that layer computes something else. The finding gives the bad blocks, the worst "
    "of them, and the cause if one of the usual ones fits. Clipping, tuned rounding (AdaRound, AdaQuant, HQQ, GPTQ), "
    "bias correction, folding and rescales that a neighbour undoes do not raise it.",
    "Quantize again from this source, and leave out any step that rewrites the file afterwards.",
)
TENSOR_CHANGED = Rule(
    "tensor_changed",
    Severity.ERROR,
    "A tensor that was not quantized differs from its source.",
    "It kept its type, and no folding, rescale or bias correction accounts for the change. Either the file is "
    "damaged or it was made from another checkpoint.",
    "Check that the source is the model that was quantized, then quantize or copy the file again.",
)
TENSOR_MISSING = Rule(
    "tensor_missing",
    Severity.ERROR,
    "A tensor that the source needs has no counterpart.",
    "The runtime computes without it or puts another in its place, and does not always say so.",
    "Quantize again from this source, and check any tool that prunes, splits or merges the file.",
)
RESCALING_MISMATCH = Rule(
    "rescaling_does_not_cancel",
    Severity.ERROR,
    "The factors of SmoothQuant, AWQ or equalization do not cancel between two layers.",
    "These methods divide a norm, or a matrix's rows, by a factor for each channel, and multiply the columns of every "
    "matrix that reads them. If one side was not saved, or a reader was left out, the layer computes something else.",
    "Save the norms from the model that the quantizer returned, and list every reader of a norm in its mappings, "
    "routers and ignored layers too.",
)
WEIGHT_RUINED = Rule(
    "weight_ruined",
    Severity.WARNING,
    "A weight is stored faithfully, but its format or range leaves little of it.",
    "The error has at least half the power of the weight itself (an SQNR under 3 dB).",
    "Give this layer more bits, or a scale for each channel or block, or leave it out of quantization.",
)
WEIGHT_RANGE_UNUSED = Rule(
    "weight_range_unused",
    Severity.WARNING,
    "A weight's scales are so large that it uses at most an eighth of its codes.",
    "Every code is right for those scales, but the tensor takes the room of its type and has lost half of the "
    "precision. Fewer bits that a quantizer keeps in a wider type do not raise it.",
    "Quantize again with scales that are taken from this weight's own range.",
)
WEIGHT_REQUANTIZED = Rule(
    "weight_requantized",
    Severity.WARNING,
    "A weight was quantized from a finer quantization of the source, not from the source itself.",
    "It was rounded twice, as by llama-quantize's `--allow-requantize`. The second rounding loses more than the "
    "first, so the tensor counts as verified. One that passed through a coarser type is a `weight_mismatch`, which "
    "names that type.",
    "Quantize again from the float model, or name the file that it was made from as the source.",
)
WEIGHT_UNEXPLAINED = Rule(
    "weight_unexplained",
    Severity.WARNING,
    "A weight differs from its source by more than rounding, and the cause cannot be told.",
    "Fine-tuning inside the quantizer does this, and so does a slightly different checkpoint. The tensor is counted "
    "as unverified.",
    "Check that the source is the model that was quantized, and compare the outputs with `--run`.",
)
WEIGHTS_UNVERIFIED = Rule(
    "weights_unverified",
    Severity.WARNING,
    "More than 1% of the source's weights could not be judged.",
    "Their counterparts were not found, could not be read, or use an unknown operator. They may well be right, but "
    "work not done is no pass. Even one such tensor makes the run `partial`, with a reason and no warning.",
    "Fix the reason given. Meanwhile, `--run` shows whether the two models compute the same.",
)
VERIFIED_FRACTION_LOW = Rule(
    "verified_fraction_low",
    Severity.ERROR,
    "Fewer weights were verified than the configuration demands.",
    "Raised only when `min-verified-fraction` is set.",
    "Fix the reason given for the unverified tensors, or lower the bound.",
)
WEIGHT_SQNR_LOW = Rule(
    "weight_sqnr_low",
    Severity.ERROR,
    "A weight's SQNR is below the configured bound.",
    "Raised only when `min-weight-sqnr` is set. There is no default, since a correctly rounded weight with outliers "
    "can score 8 dB.",
    "Give this layer more bits, or a scale for each channel or block, or lower the bound.",
)
SUBGRAPH_LEFT_FLOAT = Rule(
    "subgraph_left_float",
    Severity.WARNING,
    "No weight of a subgraph was quantized, and no exclusion covers it.",
    "Most quantizers do not enter If, Loop and Scan bodies by default. In a merged decoder that is nearly the whole "
    "model, which then is no smaller and no faster.",
    "Pass `extra_options={'EnableSubgraph': True}` to onnxruntime's quantizer, or list the nodes under "
    "`nodes_to_exclude` in the quant config.",
)
WEIGHT_STORED_TWICE = Rule(
    "weight_stored_twice",
    Severity.WARNING,
    "One source table is stored both float and quantized.",
    "A tied weight, typically an embedding that is also the output head, was quantized for one use only. The file "
    "is larger than if the table had been left alone.",
    "Quantize every operator that reads the table (add Gather to `op_types_to_quantize`), or exclude them all.",
)
SOURCE_ALREADY_QUANTIZED = Rule(
    "source_already_quantized",
    Severity.WARNING,
    "The source is as quantized as the model.",
    "The comparison then shows that the two files agree, but not that either is faithful to a float model.",
    "Name the float model as the source.",
)
