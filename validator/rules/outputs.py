"""Rules of the `outputs` step."""

from validator.report import Rule, Severity

MODEL_DOES_NOT_LOAD = Rule(
    "model_does_not_load",
    Severity.ERROR,
    "The runtime does not load the quantized model.",
    "Quantizers return normally after writing a model that no runtime accepts. The finding quotes llama.cpp or "
    "onnxruntime, which was tried on the CPU with graph optimizations off and on.",
    "Fix what the message names, or quantize without the option that produced it. For ONNX operators of your "
    "own, pass `--custom-op-library`.",
)
INFERENCE_FAILED = Rule(
    "inference_failed",
    Severity.ERROR,
    "The quantized model fails on inputs that the source accepts, or a model crashes its runtime.",
    "The model loads, but an input was renamed or frozen, a kernel rejects its operands, or the process dies.",
    "Fix the node or the input that the message names, then quantize again.",
)
INFERENCE_LIMIT_EXCEEDED = Rule(
    "inference_limit_exceeded",
    Severity.ERROR,
    "A model takes more time or memory than the limit.",
    "The limits keep a damaged or hostile model from exhausting the runner. The outputs were not compared.",
    "If the model is merely large, raise `timeout-seconds` or `memory-mib` under `[run]`, or give fewer samples.",
)
OUTPUT_SHAPE_CHANGED = Rule(
    "output_shape_changed",
    Severity.ERROR,
    "An output is missing, or has another shape than the source's on the same inputs.",
    "Quantization changes values, not shapes. It is only a warning where the shape follows from computed values, as "
    "the number of boxes that NonMaxSuppression keeps does.",
    "Check that the source is the model that was quantized, and leave out any step that rewrites the graph.",
)
OUTPUT_NOT_FINITE = Rule(
    "output_not_finite",
    Severity.ERROR,
    "An output holds NaN or infinity where the source's does not.",
    "The usual causes are an activation above 65504 in float16, and a scale of zero.",
    "Keep the layer that is named in float32 (`node_block_list` or `nodes_to_exclude`), or fix its scale.",
)
OUTPUT_OUT_OF_BOUNDS = Rule(
    "output_out_of_bounds",
    Severity.ERROR,
    "An output is further from the source's than the bounds that you set.",
    "Raised only with `--rtol`, `--atol`, `--min-sqnr`, `--min-cosine` or `--max-kl`. All but the last replace the "
    "default verdict, whose errors then become warnings.",
    "Give the model more bits, or leave in float the nodes that `--run --advise` lists, or widen the bound.",
)
OUTPUT_DIVERGES = Rule(
    "output_diverges",
    Severity.ERROR,
    "The quantized model computes something else than its weights and its precision account for.",
    "With the rounding of activations taken out, the model should equal its twin: the source with the decoded weights "
    "put in. It does not, so the graph itself is wrong, as with a bias added twice or a Relu that was dropped. "
    "For GGUF, llama.cpp disagrees with transformers on the same weights, as it does with a wrong rotary base.",
    "Compare the layer that is named with the source's. Quantize again with that layer excluded, or with another "
    "output format or release of the quantizer.",
)
OUTPUT_UNEXPLAINED = Rule(
    "output_unexplained",
    Severity.WARNING,
    "An output differs from the twin's by more than rounding, and a fault cannot be shown.",
    "The twin is not exact, the inputs were made up, or the difference is small beside what the weights cost. "
    "Bias correction causes it too, as do quantizers that approximate an operator on purpose.",
    "Compare the layer that is named with the source's, give real samples with `--inputs`, or set `--min-sqnr`.",
)
OUTPUT_RUINED = Rule(
    "output_ruined",
    Severity.WARNING,
    "Little is left of an output, though no fault of the graph was found.",
    "The error has at least half the power of the output itself (an SQNR under 3 dB), or a language model's KL "
    "divergence is one bit a token. The format is too coarse for this model. If the `weights` step failed too, "
    "this is an error.",
    "Give the weights or the activations more bits, or leave in float the nodes that `--run --advise` lists. Set "
    "`--min-sqnr` to the quality that you need.",
)
OUTPUT_SLICE_COLLAPSED = Rule(
    "output_slice_collapsed",
    Severity.ERROR,
    "Part of an output is constant, where the source's varies.",
    "Typically a detector's scores, which share one scale with its pixel coordinates and all round to zero, while the "
    "SQNR of the whole output looks fine. It is an error for scores that a Concat joins to other values, and a warning "
    "for any other slice.",
    "Add the last Concat and the nodes before it to `nodes_to_exclude`, or give boxes and scores an output each.",
)
ACTIVATION_RANGE_CLIPS = Rule(
    "activation_range_clips",
    Severity.ERROR,
    "An activation's range cuts off its values, and an output suffers for it.",
    "The model was run again without that range to show it. It is an error if more than a tenth of the values are cut "
    "off, or a twentieth at eight bits, which no calibration method does on purpose, and that causes most of the "
    "output's error. It is a warning if a few large values are.",
    "Calibrate again on data that is prepared as the real inputs are, with MinMax or a higher percentile. To find "
    "the nodes to leave in float instead, use `--run --advise`.",
)
ACTIVATION_RANGE_TOO_WIDE = Rule(
    "activation_range_too_wide",
    Severity.ERROR,
    "An activation's range is so wide that rounding erases its values, and an output suffers for it.",
    "The model was run again without that rounding to show it. It is an error if most values lie within one step of "
    "zero while fifteen sixteenths of the range go unused, and a warning if outliers or a mask do use the range.",
    "Calibrate again on data that is prepared as the real inputs are. For outliers, use Percentile calibration, "
    "SmoothQuant or 16-bit activations, or find the nodes to leave in float with `--run --advise`.",
)
OPTIMIZATION_CHANGES_OUTPUT = Rule(
    "optimization_changes_output",
    Severity.ERROR,
    "The model computes something else once onnxruntime optimizes its graph, as it does by default.",
    "Fusing QDQ nodes into an integer kernel assumes parameters that the file need not have: it discards a bias's own "
    "scale and zero point, and a weight's axis. If the model is right only when optimized, this is a warning.",
    "Quantize the layer that is named again, with its bias on input scale x weight scale, or add it to "
    "`nodes_to_exclude`.",
)
INTEGER_KERNEL_SATURATES = Rule(
    "integer_kernel_saturates",
    Severity.WARNING,
    "The model loses accuracy on this CPU, whose uint8 by int8 kernels saturate.",
    "On x86 without VNNI, onnxruntime adds pairs of products in 16 bits. The file is sound, and other CPUs run it "
    "exactly.",
    "Quantize with `reduce_range=True` or uint8 weights, or set the session option `session.x64quantprecision` to 1.",
)
RUNTIME_TOKENS_DIFFER = Rule(
    "runtime_tokens_differ",
    Severity.ERROR,
    "llama.cpp makes other tokens of a text than the source's tokenizer does.",
    "The model then reads sequences that it was not trained on. Against a checkpoint it is a warning if under a tenth "
    "of the tokens differ, since llama.cpp treats some white space in its own way even in a sound file.",
    "Convert the checkpoint again with a current converter, and compare `tokenizer.ggml.pre` and `add_bos_token`.",
)
RUNTIME_CHAT_DIFFERS = Rule(
    "runtime_chat_differs",
    Severity.ERROR,
    "llama-server makes another prompt of a conversation than the source does, or none.",
    "A chat model answers worse in a format that it was not trained on. It is a warning if the file has the "
    "checkpoint's own template, which llama.cpp then renders in another way.",
    "Put the source's template into the file, with `gguf-new-metadata --chat-template`.",
)
MASK_IGNORED = Rule(
    "mask_ignored",
    Severity.ERROR,
    "What stands in a row's padding changes its outputs, though the mask hides it.",
    "The source's outputs do not change. A single text is right, and every batch of unequal texts is wrong. Either the "
    "export lost the mask, or a calibration without padding left it no range.",
    "Export and calibrate with a padded batch, or leave the mask's nodes in float.",
)
DECODER_NOT_CAUSAL = Rule(
    "decoder_not_causal",
    Severity.ERROR,
    "A decoder's output at one position changes with the tokens after it.",
    "The source's does not. The causal mask was lost, as it is when a decoder is traced on one token or fused wrongly.",
    "Export again with several tokens, and set `unidirectional` on any fused attention.",
)
CACHE_STEP_DIFFERS = Rule(
    "cache_step_differs",
    Severity.ERROR,
    "A step on a filled cache gives other outputs than the same text does at once.",
    "The prompt is then right, and every token that is generated after it is wrong. It is a warning if an ONNX source "
    "has the same fault.",
    "Export again with a filled cache, or with `position_ids` as an input.",
)
TOKEN_TYPES_IGNORED = Rule(
    "token_types_ignored",
    Severity.WARNING,
    "The checkpoint tells two texts apart by `token_type_ids`, and the export has no such input.",
    "Single texts are right, and pairs are not, as a reranker or a reader gets them. It is an error if `--inputs` has "
    "pairs.",
    "Export again with `token_type_ids` among the inputs, if the model is ever given pairs.",
)
FLOAT16_OVERFLOW = Rule(
    "float16_overflow",
    Severity.ERROR,
    "A value that the model declares as float16 passes 65,504, and an output suffers for it.",
    "onnxruntime's CPU provider computes most such nodes in float32, which hides it. On a GPU the value is infinite, "
    "and a norm that squares it gives zeros. The model was run with those infinities to show the harm.",
    "Keep that node and the rest of its norm or layer in float32, with the converter's `node_block_list` or "
    "`op_block_list`; or fuse the norms before converting.",
)
KL_REGRESSED = Rule(
    "kl_regressed",
    Severity.ERROR,
    "With `--baseline`: a language model is further from its source than it was, on the same text.",
    "Its KL divergence rose by more than three standard errors, as it does when an importance matrix or the "
    "calibration data is lost. It is a warning if the model got smaller, or if other versions ran the baseline.",
    "Quantize as the baseline's model was quantized. If the loss is intended, turn this rule off for that change.",
)
OUTPUT_LENGTH_PINNED = Rule(
    "output_length_pinned",
    Severity.NOTE,
    "The length of an output follows from rounded values, so both models were run with the source's.",
    "A speech model rounds a duration for each phoneme. Sound quantization tips some of them over, which changes the "
    "length of the waveform and shifts all that follows. The durations are compared before they are rounded.",
    "Nothing to fix. In use, the quantized model's output may be a little longer or shorter.",
)
NODES_TO_EXCLUDE_ADVISED = Rule(
    "nodes_to_exclude_advised",
    Severity.NOTE,
    "With `--advise`: the nodes whose quantization costs the outputs most.",
    "The source was run with each rounding of the quantized model switched on and off. The fact `nodes_to_exclude` "
    "gives the quality and the size to expect for each prefix of the list.",
    "Pass as much of the list as you need to the quantizer as `nodes_to_exclude` (NNCF: `ignored_scope`).",
)
INPUTS_GENERATED = Rule(
    "inputs_generated",
    Severity.NOTE,
    "The outputs were compared on made-up inputs.",
    "They can lie outside what the model was calibrated for, so only a gross failure is an error, and the figures say "
    "little about accuracy on real data.",
    "Give real samples with `--inputs`.",
)
