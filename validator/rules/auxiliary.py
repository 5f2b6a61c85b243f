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
    "Fix the reason given, or leave the file out with `--ignore`.",
)
SIDE_FILE_MALFORMED = Rule(
    "side_file_malformed",
    Severity.ERROR,
    "A config or tokenizer file beside the model does not parse, or is not plain UTF-8.",
    "transformers and onnxruntime-genai refuse to load the folder. If the source's copy is the same, the quantization "
    "did not cause it, and this is a warning.",
    "Copy the file from the source's folder again. Look for a merge conflict, an interrupted download, or an "
    "editor that adds a byte order mark.",
)
CONFIG_CHANGED = Rule(
    "config_changed",
    Severity.ERROR,
    "A setting in a config file differs from the checkpoint's.",
    "The loader builds the model from these settings, so the same weights compute something else. Respellings such "
    "as `rope_parameters` for `rope_theta` are no change. An absent key counts as its class's default. A sampling "
    "default, a pad token or a key that transformers does not read is at most a warning.",
    "Restore the source's value. Save with the major version of transformers that wrote the source.",
)
TOKENIZER_CHANGED = Rule(
    "tokenizer_changed",
    Severity.ERROR,
    "The tokenizer turns text into other ids than the source's does.",
    "The model was trained on the source's ids. The finding names the part that differs and, where it can, a text "
    "with both its tokenizations. An absent GGUF key counts as llama.cpp's default. What affects only padding or "
    "decoding is a warning.",
    "Copy the source's tokenizer files instead of saving them anew. For GGUF, convert from the complete checkpoint.",
)
STOP_TOKENS_CHANGED = Rule(
    "stop_tokens_changed",
    Severity.ERROR,
    "The model does not stop at the tokens that end the source's answers.",
    "Without its end-of-turn token, a chat model writes on until the length limit. A further stop token is a warning, "
    "unless a GGUF file makes one of an ordinary token.",
    "Restore the source's `eos_token` and `eos_token_id`, in generation_config.json too. In a GGUF file, a second stop "
    "token goes in `tokenizer.ggml.eot_token_id`.",
)
CHAT_TEMPLATE_CHANGED = Rule(
    "chat_template_changed",
    Severity.ERROR,
    "The source's chat template is missing, or the model's renders a conversation otherwise.",
    "Servers format every conversation with it. With another format the model answers worse, and without one chat "
    "requests fail. A template that was moved to another file, or rewritten to render the same, is no change.",
    "Copy chat_template.jinja and tokenizer_config.json from the source. For GGUF, convert with both in place.",
)
TOKENIZER_RESPELT = Rule(
    "tokenizer_respelt",
    Severity.NOTE,
    "A tokenizer or chat template is stored otherwise than the source's, and nothing needs to change.",
    "The sample texts get the same ids and the sample conversations the same prompts, or the difference is one that "
    "no GGUF file could avoid.",
    "Nothing.",
)
TOKENIZER_NOT_LOADABLE = Rule(
    "tokenizer_not_loadable",
    Severity.ERROR,
    "llama.cpp refuses a GGUF file's tokenizer.",
    "A key that it needs is missing or has another type, a token is listed twice, or it does not know the algorithm or "
    "the pre-tokenizer. It is a warning if only older versions refuse the name, or if the name is missing, which "
    "llama.cpp answers with a warning of its own.",
    "Convert again with llama.cpp's converter. If the file is for a llama.cpp that is newer than the one named, turn "
    "this rule off for the key.",
)
CHAT_TEMPLATE_INVALID = Rule(
    "chat_template_invalid",
    Severity.ERROR,
    "A chat template does not parse, reaches outside Jinja's sandbox, or does not finish.",
    "Every chat request fails or hangs. A template that looks at Python's internals is an attack on servers that "
    "render it without a sandbox.",
    "Restore the template from the model's publisher.",
)
CHAT_TEMPLATE_UNSUPPORTED = Rule(
    "chat_template_unsupported",
    Severity.WARNING,
    "A GGUF file's chat template uses a part of Jinja that llama.cpp lacks.",
    "llama.cpp has a Jinja engine of its own. A request that reaches that line fails, though transformers renders it.",
    "Rewrite the line and store the template with gguf-new-metadata, or require a later llama.cpp.",
)
TURN_END_NOT_A_STOP = Rule(
    "turn_end_not_a_stop",
    Severity.WARNING,
    "llama.cpp does not stop at the token with which a GGUF file's chat template ends a turn.",
    "It stops only at the ids that the keys name, and at some tokens that it knows by their spelling. The model goes "
    "on to write the user's next turn.",
    "Set `tokenizer.ggml.eot_token_id` to that token, with gguf-new-metadata.",
)
