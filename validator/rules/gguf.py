"""Rules that only GGUF files need. The steps report them beside the rules that all formats share."""

from validator.report import Rule, Severity

SHARD_MISSING = Rule(
    "gguf_shard_missing",
    Severity.ERROR,
    "A shard of a split model is absent.",
    "llama.cpp finds the shards by their names, `NAME-00001-of-00003.gguf` and so on, and refuses the model if one "
    "is missing.",
    "Put all shards in one folder, under the names that llama-gguf-split gave them.",
)
SHARD_MISMATCH = Rule(
    "gguf_shard_mismatch",
    Severity.ERROR,
    "The shards of a split model do not belong together.",
    "A shard's number or count is not the one in its name, or the shards do not declare the number of tensors that "
    "they hold. They were renamed, or come from different splits, and llama.cpp refuses them.",
    "Split the model again with llama-gguf-split, and replace all shards together.",
)
NAME_REPEATED = Rule(
    "gguf_name_repeated",
    Severity.ERROR,
    "Two tensors, or two metadata keys, have one name.",
    "llama.cpp refuses the file, and other readers take one of the two.",
    "Write the file again, and check any script that edits or merges it.",
)
TENSOR_MISPLACED = Rule(
    "gguf_tensor_misplaced",
    Severity.ERROR,
    "A tensor's offset is not aligned, or its bytes overlap another's.",
    "Runtimes refuse the file or read the wrong bytes.",
    "Write the file again with llama-quantize or the gguf package, which compute the offsets.",
)
TYPE_REFUSED = Rule(
    "gguf_type_refused",
    Severity.ERROR,
    "A tensor has a type code that llama.cpp refuses.",
    "The type was removed, as the repacked Q4_0_4_4 family was in 2024, or the code stands for no type at all, as "
    "after a flipped bit. llama.cpp does not load the model.",
    "Quantize again with a current llama-quantize. If the file is for a fork with types of its own, turn this rule "
    "off: those tensors then count as unverified.",
)
NOT_LOADABLE = Rule(
    "gguf_not_loadable",
    Severity.WARNING,
    "The file is valid GGUF, but llama.cpp refuses it.",
    "llama.cpp wants tensors back to back in the order of the header, names under 64 bytes, at most four "
    "dimensions, and no arrays of arrays. Other runtimes may not mind.",
    "Write the file again with llama-quantize or the gguf package, unless it is meant for another runtime.",
)
TRAILING_BYTES = Rule(
    "gguf_trailing_bytes",
    Severity.WARNING,
    "The file goes on after its last tensor.",
    "Runtimes ignore the rest. It is left by a download that was resumed twice, or by a header that lost a tensor.",
    "Copy or quantize the model again, and compare the sizes.",
)
UNSUPPORTED = Rule(
    "gguf_unsupported",
    Severity.WARNING,
    "Part of the file cannot be checked here.",
    "It has a tensor type or a GGUF version that is too new, it is big-endian, or the gguf package is absent. That "
    "is no sign of damage, but the run's status is `partial`.",
    "Install the newest gguf package; a type that only llama.cpp's sources have must wait for its next release. A "
    "big-endian file can be converted with gguf-convert-endian.",
)
METADATA_CHANGED = Rule(
    "gguf_metadata_changed",
    Severity.ERROR,
    "A metadata key that runtimes act on was lost, changed or added.",
    "The keys hold the tokenizer, the chat template, the special tokens and the architecture's parameters. With the "
    "wrong ones a model loads and writes text, but never stops, or ignores its prompt format. Quantizing and "
    "splitting change only `general.file_type`, `general.quantization_version`, `general.alignment`, `quantize.*` "
    "and `split.*`.",
    "Quantize again without `--override-kv`. If the change is intended, make it in the source too, with "
    "gguf-new-metadata, or turn this rule off for the key.",
)
DESCRIPTION_CHANGED = Rule(
    "gguf_description_changed",
    Severity.WARNING,
    "A metadata key that only describes the model differs from the source's.",
    "Names, licences and links change no output, but the source may not be the file that was quantized. A "
    "descriptive key that was added is a note.",
    "Check that the source is the model that was quantized.",
)
SCALE_NOT_FINITE = Rule(
    "gguf_scale_not_finite",
    Severity.ERROR,
    "A block's scale is NaN or infinite.",
    "All weights of the block decode to NaN or infinity, and so does every output that they reach. llama.cpp looks "
    "only with `--check-tensors`.",
    "Look for NaN or huge values in the source and in the importance matrix, then quantize again.",
)
VALUE_NOT_FINITE = Rule(
    "gguf_value_not_finite",
    Severity.ERROR,
    "A float tensor holds NaN or infinity.",
    "Converting to F16 turns values past 65504 into infinity. It is a warning if the source has as many such values, "
    "or if there is no source and none of them is NaN, since a mask may be infinite on purpose.",
    "Convert to BF16 or F32 instead of F16, or fix the source.",
)
TENSOR_ADDED = Rule(
    "gguf_tensor_added",
    Severity.WARNING,
    "The model has a tensor that its source lacks.",
    "There is nothing to check it against, and llama.cpp refuses a file with tensors that its architecture does not "
    "use. An `output.weight` made from a tied embedding is checked against the embedding instead.",
    "Check that the source is the model that was quantized.",
)
TYPE_FELL_BACK = Rule(
    "gguf_type_fell_back",
    Severity.WARNING,
    "Most weights are not stored in the type that the file's name gives.",
    "The K and IQ types need rows that are a multiple of 256 long. llama-quantize gives other rows a wider or plainer "
    "type, so the file is larger than its name suggests, and may nearly equal that of another preset.",
    "Publish a preset that suits the model's width, such as Q4_0, Q5_0 or IQ4_NL, or say so beside the file.",
)
IMATRIX_UNUSED = Rule(
    "gguf_imatrix_unused",
    Severity.WARNING,
    "The file names an importance matrix that changed nothing.",
    "llama-quantize records a matrix even if it has no entry for any tensor, and the file is then the plain rounding. "
    "A sample of each tensor in Q4_0 to Q5_1 or Q4_K to Q6_K tells.",
    "Make the matrix from this very model with llama-imatrix, and quantize again.",
)
BLOCKS_DIFFER = Rule(
    "gguf_blocks_differ",
    Severity.NOTE,
    "Blocks differ from the reference encoder's, and are sound.",
    "An importance matrix or tuned rounding changes nearly every block, and a build with fused multiply-add changes "
    "up to a third.",
    "Nothing. If an importance matrix was used, `--libggml` with `--imatrix` reproduces the bytes.",
)
REFERENCE_PARTIAL = Rule(
    "gguf_reference_partial",
    Severity.NOTE,
    "Not every block was compared with a reference encoder's bytes.",
    "Python has no encoder for the K and IQ types, and libggml's are slow enough to be given a sample of the rows. "
    "Every block is still decoded and compared with its source.",
    "Nothing. `--libggml` gives the K and IQ types a reference.",
)
LIBGGML_FAILED = Rule(
    "gguf_libggml_failed",
    Severity.WARNING,
    "The library named by `--libggml` crashed or hung.",
    "The remaining blocks were judged without it, and the run's status is `partial`.",
    "Try the library with `quantvet self-test --libggml PATH`, or use another build of llama.cpp.",
)
