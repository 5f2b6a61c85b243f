"""What quantizers add to the names of nodes, tensors and values."""

import re

_NODE_SUFFIX = re.compile(
    r"(_MatMul)?(_quant|_quantized|_matmul_Q\d|_Q\d|_Bnb4|_compressed_matmul)$|(_MatMul|/MatMulAddFusion/?)$"
)
_TENSOR_SUFFIX = re.compile(r"(_Transposed)?(_quantized|_DQ_Q\d|_Q\d(G\d+)?|_Bnb4|_compressed|_fp16)$")
_TENSOR_PREFIX = re.compile(r"^q_output_(.*)_\d+$")
_VALUE_SUFFIX = re.compile(r"(_QuantizeLinear_Input|_output_quantized|_quantized)$")


def node_stem(name: str) -> str:
    return _NODE_SUFFIX.sub("", name)


def tensor_stem(name: str) -> str:
    return _TENSOR_SUFFIX.sub("", _TENSOR_PREFIX.sub(r"\1", name))


def value_stem(name: str) -> str:
    return _VALUE_SUFFIX.sub("", name)
