"""The script that loads libggml in a child process. It imports only the standard library.

A request is REQUEST, then the input, then any importance as one float32 for each column. The reply is the output.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

REQUEST = struct.Struct("<5q")
"""The operation, the type's code, the number of rows, the weights in a row, and the bytes of input."""
DESCRIBE, ENCODE, DECODE = range(3)
DESCRIPTION = struct.Struct("<qq?")
"""The weights in a block, the bytes of a block, and whether the encoder requires an importance matrix."""
_FLOAT_DECODERS = {"f16": "ggml_fp16_to_fp32_row", "bf16": "ggml_bf16_to_fp32_row"}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._quantize = self._function(
            "ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p
        )
        self._requires_imatrix = self._function("ggml_quantize_requires_imatrix", c_bool, c_int)
        self._block_values = self._function("ggml_blck_size", c_int64, c_int)
        self._block_bytes = self._function("ggml_type_size", c_size_t, c_int)
        self._type_name = self._function("ggml_type_name", c_char_p, c_int)
        # Some builds fill their float16 tables here, and decode zeros without it.
        self._function("ggml_init", c_void_p, _InitParams)(_InitParams(2**16, None, False))

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(self._library, name)
        function.restype = result
        function.argtypes = arguments
        return function

    def _decoder(self, type_name: str) -> Any:
        symbol = _FLOAT_DECODERS.get(type_name, f"dequantize_row_{type_name}")
        if not hasattr(self._library, symbol):
            return None
        return self._function(symbol, None, c_void_p, c_void_p, c_int64)

    def _describe(self, code: int, type_name: str) -> bytes:
        """Give nothing if the library lacks the type. Asking it about a code that it does not know would abort."""
        if self._decoder(type_name) is None or self._type_name(code).decode() != type_name:
            return b""
        return DESCRIPTION.pack(self._block_values(code), self._block_bytes(code), self._requires_imatrix(code))

    def _encode(self, code: int, rows: int, row_length: int, values: bytes, importance: bytes) -> bytes:
        out = ctypes.create_string_buffer(rows * row_length // self._block_values(code) * self._block_bytes(code))
        self._quantize(code, values, out, 0, rows, row_length, importance or None)
        return out.raw

    def _decode(self, code: int, count: int, blocks: bytes) -> bytes:
        out = ctypes.create_string_buffer(4 * count)
        self._decoder(self._type_name(code).decode())(blocks, out, count)
        return out.raw

    def answer(self, request: bytes) -> bytes:
        operation, code, rows, row_length, input_bytes = REQUEST.unpack_from(request)
        input_end = REQUEST.size + input_bytes
        data = request[REQUEST.size : input_end]
        if operation == DESCRIBE:
            return self._describe(code, data.decode())
        if operation == ENCODE:
            return self._encode(code, rows, row_length, data, importance=request[input_end:])
        return self._decode(code, rows * row_length, data)


def start(path: str) -> Callable[[bytes], bytes]:
    return _Library(path).answer
