"""Rules for files and tensors that cannot be read. The `integrity` step reports them."""

from validator.report import Rule, Severity
from validator.system.errors import Damage

FILE_UNREADABLE = Rule(
    "file_unreadable",
    Severity.ERROR,
    "A model file cannot be opened or read.",
    "It is absent, is not a regular file, or the system refuses to read it. Nothing about it can be checked.",
    "Check the path, the target of any symlink, and the file's permissions.",
)
FILE_EMPTY = Rule(
    "file_empty",
    Severity.ERROR,
    "A model file has no bytes.",
    "An export or a download failed after it had created the file. An empty file parses as a model with no graph.",
    "Export or download the model again, and check that the disk is not full.",
)
FILE_LFS_POINTER = Rule(
    "file_lfs_pointer",
    Severity.ERROR,
    "A Git LFS pointer stands in for a model.",
    "The checkout holds a few lines of text that name the model, not the model itself.",
    "Run `git lfs pull`; in a workflow, give actions/checkout `lfs: true`.",
)
FILE_HTML = Rule(
    "file_html",
    Severity.ERROR,
    "An HTML page was saved as a model.",
    "A download fetched an error page, a login page or the page that shows the file.",
    "Download the model again from its raw address (on Hugging Face, `resolve` instead of `blob`) with `curl -fL`.",
)
FILE_TRUNCATED = Rule(
    "file_truncated",
    Severity.ERROR,
    "A model file ends before its contents do.",
    "A copy, an upload or an export stopped part-way. No runtime loads the file.",
    "Copy, download or export the model again, and compare the sizes.",
)
FILE_MALFORMED = Rule(
    "file_malformed",
    Severity.ERROR,
    "A file is not a model of the format that it claims.",
    "Its bytes do not parse. It is another kind of file, or it was damaged, as by a conversion of line ends.",
    "Export the model again, and mark it as binary in `.gitattributes`.",
)
SYMLINK_ESCAPES = Rule(
    "symlink_escapes",
    Severity.ERROR,
    "A symlink leads out of the workspace and away from the model.",
    "Following it would let a pull request have any file of the runner read. Links that stay inside the workspace "
    "or the model's folder work, and so do those of the Hugging Face cache.",
    "Commit the file itself, or pass the path that the link leads to.",
)
LIMIT_EXCEEDED = Rule(
    "limit_exceeded",
    Severity.ERROR,
    "A file exceeds a limit on nesting, counts or name length.",
    "The limits lie far above real models. They keep a damaged or hostile file from exhausting the runner.",
    "Export the model again; the limits are listed in docs/limits.md.",
)
EXTERNAL_DATA_MISSING = Rule(
    "external_data_missing",
    Severity.ERROR,
    "A data file that the model refers to is absent.",
    "The model records the name of the file that holds its weights. Renaming or forgetting that file breaks it.",
    "Put the data file beside the model, under the name that the model records. To rename it, save the model again.",
)
EXTERNAL_DATA_TRUNCATED = Rule(
    "external_data_truncated",
    Severity.ERROR,
    "A data file is shorter than the tensors that it should hold.",
    "The tensors at its end cannot be loaded. It was cut short, or it belongs to another version of the model.",
    "Copy or save the model and its data file again, together.",
)
EXTERNAL_DATA_OUTSIDE = Rule(
    "external_data_outside",
    Severity.ERROR,
    "A tensor's data is located outside the model's folder.",
    "onnx and onnxruntime refuse absolute locations and ones that climb out with `..`, and so does this check.",
    "Save the model with a plain file name as `location`, and keep that file beside it.",
)
PAYLOAD_SIZE_MISMATCH = Rule(
    "payload_size_mismatch",
    Severity.ERROR,
    "A tensor's bytes do not fit its shape and type.",
    "Runtimes refuse the tensor or read the wrong bytes. The usual cause is a sub-byte type stored one value a "
    "byte: n 4-bit values take ceil(n/2) bytes, the first in the low nibble.",
    "Write the tensor with `onnx.numpy_helper.from_array`, which packs it, or quantize again.",
)
FORMAT_MISMATCH = Rule(
    "format_mismatch",
    Severity.ERROR,
    "The source is of a format that the model cannot be compared with.",
    "A source is a float model of the same format, or a safetensors checkpoint.",
    "Name the checkpoint, or the float model that the quantizer was given, as the source.",
)

BY_DAMAGE = {
    Damage.UNREADABLE: FILE_UNREADABLE,
    Damage.EMPTY: FILE_EMPTY,
    Damage.LFS_POINTER: FILE_LFS_POINTER,
    Damage.HTML: FILE_HTML,
    Damage.TRUNCATED: FILE_TRUNCATED,
    Damage.MALFORMED: FILE_MALFORMED,
    Damage.LINK_ESCAPES: SYMLINK_ESCAPES,
    Damage.LIMIT: LIMIT_EXCEEDED,
    Damage.DATA_MISSING: EXTERNAL_DATA_MISSING,
    Damage.DATA_SHORT: EXTERNAL_DATA_TRUNCATED,
    Damage.DATA_OUTSIDE: EXTERNAL_DATA_OUTSIDE,
    Damage.PAYLOAD_SIZE: PAYLOAD_SIZE_MISMATCH,
}
