"""Rules for checkpoints in safetensors files."""

from validator.report import Rule, Severity

SHARD_MISSING = Rule(
    "safetensors_shard_missing",
    Severity.ERROR,
    "A shard of a checkpoint is absent.",
    "Loaders stop at the missing file, or skip it and leave its layers with random weights.",
    "Copy or upload the whole folder again.",
)
INDEX_MISMATCH = Rule(
    "safetensors_index_mismatch",
    Severity.ERROR,
    "The index and the shards disagree.",
    "The index is absent or left from another save. Loaders go by it, so they fail or miss tensors.",
    "Save the checkpoint into an empty folder, so that no index or shard of an earlier save remains.",
)
FILE_UNUSED = Rule(
    "safetensors_file_unused",
    Severity.WARNING,
    "The folder holds shards that are not part of the checkpoint.",
    "They are left from an earlier save and were not checked. A loader that reads every file mixes the two saves, "
    "and vLLM loads a consolidated.safetensors in place of the checkpoint.",
    "Delete them.",
)
TENSOR_REPEATED = Rule(
    "safetensors_tensor_repeated",
    Severity.ERROR,
    "Two shards hold a tensor of one name.",
    "Which of them is used depends on the order in which a loader reads the files.",
    "Save the checkpoint again, into an empty folder.",
)
TENSOR_ABSENT = Rule(
    "safetensors_tensor_absent",
    Severity.ERROR,
    "A quantized layer lacks one of its tensors.",
    "Without its codes, scales or zero points, or a static scale for its activations or the KV cache, the layer "
    "fails to load or runs on uninitialized memory. A tensor that only one of several like blocks lacks is a warning.",
    "Quantize and save the model again. If the scheme has no such tensor, correct `quantization_config`.",
)
TENSOR_LEFT_OVER = Rule(
    "safetensors_tensor_left_over",
    Severity.ERROR,
    "A layer has a tensor that its scheme does not use.",
    "vLLM refuses a tensor that it has no parameter for, and transformers drops it. A tensor that is no part of a "
    "quantized layer and only has no counterpart in the source is a warning, unless it is a bias that the config "
    "makes transformers add.",
    "Save the model again. If the tensor belongs there, `quantization_config` declares the wrong scheme.",
)
CONFIG_MISSING = Rule(
    "quantization_config_missing",
    Severity.ERROR,
    "The weights are quantized, but config.json does not say how.",
    "Loaders then take the codes for float weights, or find no weights at all. A declaration that stands only in an "
    "older side file, such as quantize_config.json, is a warning: transformers does not read it.",
    "Keep the config.json that the quantizer wrote; do not copy the source's over it.",
)
CONFIG_INVALID = Rule(
    "quantization_config_invalid",
    Severity.ERROR,
    "A setting of `quantization_config` is absent or not valid.",
    "No loader can build the layers from it. A setting that is wrong but that loaders do not go by is a warning.",
    "Correct the setting, or keep the config.json that the quantizer wrote.",
)
IGNORE_LIST_MISMATCH = Rule(
    "ignore_list_mismatch",
    Severity.ERROR,
    "The config's targets and ignore list disagree with what is stored.",
    "Loaders build each layer as the config says. They then find no weight for it, or read codes as floats.",
    "List exactly the layers that stayed float, under the names that their tensors have.",
)
GROUP_INDEX_INVALID = Rule(
    "group_index_invalid",
    Severity.ERROR,
    "A g_idx tensor does not fit the groups, or the config does not declare it.",
    "g_idx gives each column its group. With a wrong one, or one that loaders ignore, columns get the wrong scales.",
    "Quantize again, and keep `desc_act` or `actorder` as the quantizer wrote it.",
)
SCHEME_UNKNOWN = Rule(
    "quantization_method_unknown",
    Severity.WARNING,
    "There is no decoder for this method or layout.",
    "Its weights and scales were not checked, so the result is `partial`. The other steps ran.",
    "docs/safetensors.md lists the layouts that can be checked.",
)
ADAPTER_NOT_MERGED = Rule(
    "adapter_not_merged",
    Severity.ERROR,
    "The source has a PEFT adapter, and the model holds the weights of its base.",
    "Converters and quantizers read the base's files and pass over the adapter without a word. The model loads and "
    "runs, and has lost all of the fine-tuning.",
    "Call `merge_and_unload()`, save the result and quantize that. If the base is what you meant, or its weights are "
    "merged already, name its model.safetensors as the source.",
)
TENSOR_MISNAMED = Rule(
    "safetensors_tensor_misnamed",
    Severity.ERROR,
    "Tensors are saved under names that the loader does not look for.",
    "transformers drops them, fills their layers with random values, and runs. The usual causes are the prefix of a "
    "wrapper, and experts that were saved under another model's names. It is a warning for a model with its own code.",
    "Save the unwrapped model with `save_pretrained`, or give the tensors the names that the source has.",
)
WEIGHTS_NOT_FOUND = Rule(
    "safetensors_file_misnamed",
    Severity.ERROR,
    "The weights are in a file that transformers does not look for.",
    "`from_pretrained` stops with an error. vLLM reads files of any name, so with `--target vllm` it is a warning.",
    "Rename the file to model.safetensors, or the index to model.safetensors.index.json.",
)
DRAFT_HEAD_LOST = Rule(
    "mtp_head_lost",
    Severity.WARNING,
    "The layers for multi-token prediction (MTP) were lost, and config.json still declares them.",
    "transformers drops them when it loads and saves a model. The model itself is whole, but a server that drafts with "
    "them refuses to start or uses random weights, and llama.cpp's converter writes a file that does not load. It is a "
    "note if config.json does not count them.",
    "Copy the source's MTP tensors in and put them on the ignore list, or set their number in config.json to 0.",
)
SCALE_UNCALIBRATED = Rule(
    "activation_scale_uncalibrated",
    Severity.WARNING,
    "Static scales of activations, or of the KV cache, still have the value that they started with.",
    "The layer saw no calibration data. Its activations are then clipped, or rounded to a few levels.",
    "Quantize again with calibration data that reaches every expert, or with dynamic activations.",
)
