"""Rules of the `auxiliary` step."""

from validator.report import Rule, Severity

SIDE_FILE_MISSING = Rule(
    "side_file_missing",
    Severity.ERROR,
    "A file of the source's folder is not in the quantized model's folder.",
    "Quantizers write only the model. Without its tokenizer, labels or preprocessing config, the folder cannot be "
    "used in place of the source's. A GGUF file holds these itself, so there it is a warning unless the folders "
    "were named.",
    "Copy the file from the source's folder, or leave it out of the comparison with `--ignore`.",
)
SIDE_FILE_CHANGED = Rule(
    "side_file_changed",
    Severity.ERROR,
    "A side file differs from the source's.",
    "Quantization changes no tokenizer and no config. With another vocabulary or other preprocessing, the model runs "
    "and gives wrong answers. For JSON, the finding names the keys that differ.",
    "Copy the file from the source's folder again, or pass `--ignore` if the change is intended.",
)
SIDE_FILE_REFORMATTED = Rule(
    "side_file_reformatted",
    Severity.NOTE,
    "A side file has other bytes but says the same.",
    "It differs only in line ends, in the layout of its JSON, or in the stamp of the tool that saved it, such as "
    "`transformers_version` or an added `quantization_config`.",
    "Nothing, unless the bytes must match; then copy the file instead of saving it anew.",
)
SIDE_FILE_EXTRA = Rule(
    "side_file_extra",
    Severity.NOTE,
    "The quantized model's folder has a file that the source's has not.",
    "Some quantizers leave their settings or a log beside the model.",
    "Nothing, unless the file was committed by mistake.",
)
SIDE_FILE_NOT_COMPARED = Rule(
    "side_file_not_compared",
    Severity.WARNING,
    "The contents of a side file were not compared.",
    "The source's copy cannot be read, is a link that leads out of the workspace, or is larger than "
    "`--max-hash-bytes`. The run's status is `partial`.",
    "Mend the reason given, or leave the file out with `--ignore`.",
)
