"""Rules for an ONNX graph that is not well formed. A defect that the source has too is a warning, marked inherited."""

from validator.report import Rule, Severity

DANGLING_INPUT = Rule(
    "dangling_input",
    Severity.ERROR,
    "A node or a graph output reads a value that nothing defines.",
    "A tool removed or renamed a node or an initializer and left its readers behind. No runtime loads the model.",
    "Quantize again without the pass that edits the graph, or point the reader at the value's new name.",
)
DUPLICATE_VALUE = Rule(
    "duplicate_value",
    Severity.ERROR,
    "One name is defined twice.",
    "A value has one producer, also across a graph and its subgraphs. onnxruntime refuses a second one, and of two "
    "initializers it silently takes the last. Two copies of the same constant are a warning.",
    "Give each definition its own name. Quantizing a model twice, or merging two graphs, causes this.",
)
DUPLICATE_NODE_NAME = Rule(
    "duplicate_node_name",
    Severity.ERROR,
    "Two nodes of one graph have the same name.",
    "onnxruntime refuses the model, although onnx's checker passes it.",
    "Give the source's nodes unique names before quantizing: quantizers derive new names from them.",
)
GRAPH_CYCLE = Rule(
    "graph_cycle",
    Severity.ERROR,
    "A node depends on its own output, or a function calls itself.",
    "No order of evaluation exists. It happens when a tool inserts a node and then rewires that node's own input too.",
    "Point the node's input at the value that it was meant to read.",
)
NODES_NOT_SORTED = Rule(
    "nodes_not_sorted",
    Severity.WARNING,
    "A node comes before one that it reads from.",
    "The standard asks for topological order. onnxruntime sorts for itself, but onnx's checker and some compilers "
    "refuse the file. Quantizers often overlook the values that a subgraph reads from outside.",
    "Sort the graph before saving, with `onnx_ir`'s `Graph.sort()` for example.",
)
TYPE_MISMATCH = Rule(
    "type_mismatch",
    Severity.ERROR,
    "A value's type does not fit the operator that reads it, or its own declaration.",
    "Runtimes do not convert, and refuse the model. Conversion to float16 causes most of these: a tensor stays "
    "float32, or an existing Cast keeps `to=FLOAT` while its output is declared float16.",
    "Convert with onnxruntime's `transformers.float16`, or put the node in `node_block_list`. A zero point has the "
    "type of its codes.",
)
SHAPE_MISMATCH = Rule(
    "shape_mismatch",
    Severity.ERROR,
    "The shapes of a node's inputs do not fit together.",
    "onnxruntime infers shapes as it loads a model, and refuses it. The usual cause is a weight that was stored "
    "transposed, flattened or packed under the wrong dimensions. In a subgraph, which may never run, it is a warning.",
    "Store the weight in the shape that the operator takes, or quantize again.",
)
OPERATOR_NOT_IN_OPSET = Rule(
    "operator_not_in_opset",
    Severity.ERROR,
    "The declared opset lacks an operator that the graph uses.",
    "The operator came later, was withdrawn, or belongs to another domain. No runtime loads the model.",
    "Convert the source with `onnx.version_converter` and quantize again; editing `opset_import` converts nothing.",
)
OPERATOR_NOT_STANDARD = Rule(
    "operator_not_standard",
    Severity.WARNING,
    "An operator of the default domain exists only in onnxruntime.",
    "onnxruntime's optimizers write SimplifiedLayerNormalization, and LayerNormalization below opset 17, without a "
    "domain. It runs them; onnx's checker and other runtimes refuse them. This is only a note for a model that "
    "has `com.microsoft` operators too, as those of onnxruntime-genai's builder do: it is made for onnxruntime.",
    "If the model is for another runtime, leave out onnxruntime's fusions: pre-process with `skip_optimization=True`.",
)
NODE_INVALID = Rule(
    "node_invalid",
    Severity.ERROR,
    "A node's attributes, inputs or outputs are not those of its operator in the declared opset.",
    "No runtime loads the model. Most often DequantizeLinear has `axis` below opset 13, or `block_size` below 21.",
    "Convert the source to the opset that the scheme needs (13 for `per_channel=True`), then quantize again.",
)
TYPE_NOT_IN_OPSET = Rule(
    "type_not_in_opset",
    Severity.ERROR,
    "An operator takes a type only from a later opset than the declared one.",
    "QuantizeLinear and DequantizeLinear take float8 from opset 19, 4-bit and 16-bit integers from 21, float4 from 23 "
    "and 2-bit integers from 25. No runtime loads the model.",
    'Convert the source to that opset before quantizing, or set `extra_options={"UseQDQContribOps": True}`.',
)
DOMAIN_NOT_IMPORTED = Rule(
    "domain_not_imported",
    Severity.WARNING,
    "A node's domain is missing from `opset_import`.",
    "onnxruntime assumes the newest version of each domain that it knows. onnx's checker and other runtimes refuse "
    "the model.",
    'Add it before saving: `model.opset_import.add(domain="com.microsoft", version=1)`, for example.',
)
IR_VERSION_TOO_OLD = Rule(
    "ir_version_too_old",
    Severity.WARNING,
    "The model uses something that its IR version does not have.",
    "Quantizers add float8 and 4-bit tensors without raising the version. onnxruntime loads the file, but onnx's "
    "checker refuses it.",
    "Set `model.ir_version` to the version that the message names.",
)
VERSION_UNKNOWN = Rule(
    "version_unknown",
    Severity.WARNING,
    "An opset or the IR version is newer than the installed onnx.",
    "Its operators and types cannot be checked, and runtimes as old as that onnx refuse the model.",
    "Upgrade onnx where this check runs. If the number is a slip, restore the source's.",
)
DECLARATION_INVALID = Rule(
    "declaration_invalid",
    Severity.ERROR,
    "Something that every model must declare is missing or impossible.",
    "A model needs an IR version, an output, and a type for each input and tensor. Where onnxruntime does without, "
    "as for the graph's name or an output's type, this is a warning.",
    "Export the model again, and build edited graphs with `onnx.helper`.",
)
EXTERNAL_DATA_OVERLAP = Rule(
    "external_data_overlap",
    Severity.ERROR,
    "Two tensors claim the same bytes of a data file.",
    "One of them loads the other's values, and no runtime notices. Tensors of one type that share exactly one range "
    "pass, unless the file has a hole that one of them would fill.",
    "Load the model with its data and save both again; do not edit offsets or merge data files by hand.",
)
EXTERNAL_DATA_UNREFERENCED = Rule(
    "external_data_unreferenced",
    Severity.WARNING,
    "Half or more of a data file belongs to no tensor.",
    "`onnx.save` appends to a data file that exists, so saving twice doubles it. The model works, but users download "
    "bytes that it never reads.",
    "Delete the data file before saving the model.",
)
