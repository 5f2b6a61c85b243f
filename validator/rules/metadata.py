"""Rules of step 3, which compares the header and the signature with the source's."""

from validator.report import Rule, Severity

PRODUCER_CHANGED = Rule(
    "producer_changed",
    Severity.NOTE,
    "The model names another producer than its source.",
    "Most quantizers stamp their own name and version. No runtime acts on the stamp.",
    "Nothing needs fixing. To keep the source's stamp, set `producer_name` and `producer_version` before saving.",
)
HEADER_CHANGED = Rule(
    "header_changed",
    Severity.NOTE,
    "A descriptive field of the header differs from the source's.",
    "Quantizers and optimizers clear or rewrite the model's version, domain and description. No runtime acts on them.",
    "If your own tools read the field, copy it from the source before saving.",
)
IR_VERSION_RAISED = Rule(
    "ir_version_raised",
    Severity.NOTE,
    "The IR version was raised as far as the new types or the opset need.",
    "4-bit integers need IR version 10 and float8 needs 9, for example. Older runtimes refuse the model.",
    "Check that the runtime you deploy to reads this IR version.",
)
IR_VERSION_CHANGED = Rule(
    "ir_version_changed",
    Severity.WARNING,
    "The IR version changed, and quantization does not explain it.",
    "A runtime refuses any IR version newer than its own, so a needless raise locks out runtimes that load the source. "
    "`onnx.helper.make_model` stamps the newest version unless it is told otherwise.",
    "Set `model.ir_version` to the source's before saving.",
)
OPSET_RAISED = Rule(
    "opset_raised",
    Severity.NOTE,
    "The default opset was raised as far as the new types or operators need.",
    "Per-axis scales need opset 13, float8 needs 19, and 16-bit, 4-bit and blocked quantization need 21.",
    "Check that the runtime you deploy to supports this opset.",
)
OPSET_CHANGED = Rule(
    "opset_changed",
    Severity.ERROR,
    "An opset changed, and quantization does not explain it.",
    "The opset fixes what each operator means and which runtimes load the model. It is a warning if the default opset "
    "had to be raised but went further than needed, or if another domain that the source uses changed its version.",
    "Keep the source's opset. If the change is intended, convert the source first and quantize the converted model.",
)
DOMAINS_CHANGED = Rule(
    "domains_changed",
    Severity.NOTE,
    "Operator domains were added or dropped.",
    "Quantizers import the domains of their own operators, and onnxruntime's optimizer imports all that it knows.",
    "Check that the runtime you deploy to has the operators of each domain that the graph uses.",
)
IO_RENAMED = Rule(
    "io_renamed",
    Severity.ERROR,
    "An input or output has another name than in the source.",
    "Callers feed and fetch by name, so code that runs the source fails on this model.",
    "Restore the name. A tool that adds a node at the edge of the graph must rename the inner value, not the outer.",
)
IO_REMOVED = Rule(
    "io_removed",
    Severity.ERROR,
    "An input or output of the source is gone.",
    "onnxruntime refuses a feed or a fetch of a name that the model lacks.",
    "Turn off the pass that prunes the graph, or prune the source in the same way before quantizing.",
)
IO_ADDED = Rule(
    "io_added",
    Severity.ERROR,
    "The model has an input or output that the source lacks.",
    "Callers do not feed a new input, so the model does not run. A new output after the others is a warning: it is "
    "usually left over from calibration or debugging.",
    "Remove it. If it is a weight, its initializer was lost: quantize again.",
)
IO_REORDERED = Rule(
    "io_reordered",
    Severity.ERROR,
    "Inputs or outputs come in another order than in the source.",
    "Callers that bind by position, as `session.run(None, ...)` does for outputs, get the wrong tensor with no error.",
    "Sort `graph.input` and `graph.output` as the source has them before saving.",
)
IO_TYPE_CHANGED = Rule(
    "io_type_changed",
    Severity.ERROR,
    "An input or output has another type than in the source.",
    "Runtimes do not convert: a caller that feeds float32 to a float16 input gets an error.",
    "Convert with `keep_io_types=True`. If callers expect the new type, pass `--ignore-rule io_type_changed`.",
)
IO_SHAPE_CHANGED = Rule(
    "io_shape_changed",
    Severity.ERROR,
    "An input or output has another rank or size than in the source.",
    "Callers built for the source feed or expect the wrong shape. It is a warning if the declaration only says less "
    "than before about an output, or if an input's dynamic axis lost the name by which it can be overridden.",
    "Turn off the pass that changes the layout, such as Quark's `ConvertNCHWToNHWC`, or apply it to the source too.",
)
DYNAMIC_AXIS_FROZEN = Rule(
    "dynamic_axis_frozen",
    Severity.ERROR,
    "An axis that was dynamic in the source has a fixed size.",
    "The model refuses every other batch size or sequence length. On an output, past its first axis, it is a warning: "
    "exporters often name those axes wrongly.",
    "Quantize without fixing shapes (`make_dynamic_shape_fixed`, Quark's `FixShapes`), or fix them in the source too.",
)
IO_SHAPE_REFINED = Rule(
    "io_shape_refined",
    Severity.NOTE,
    "A dimension gained a name or a size.",
    "Quantizers run shape inference, which records what the source left unsaid. The model accepts the same inputs.",
    "Nothing needs fixing.",
)
INITIALIZER_INPUTS_DROPPED = Rule(
    "initializer_inputs_dropped",
    Severity.NOTE,
    "Initializers are no longer listed as inputs.",
    "Older exporters list every weight as an input with a default value. Quantizers drop those entries.",
    "Nothing needs fixing, unless callers override these tensors: then exclude their nodes from quantization.",
)
METADATA_PROPS_LOST = Rule(
    "metadata_props_lost",
    Severity.WARNING,
    "Entries of the source's `metadata_props` are gone or have other values.",
    "Applications keep class names, input sizes and normalization constants there, and fail or guess without them.",
    "Copy them over with `onnx.helper.set_model_props` before saving.",
)
