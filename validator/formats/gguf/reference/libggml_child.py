"""The process that loads libggml. It is run as a script, and imports only the standard library.

A request is REQUEST, the input, and `importance` floats. A reply is REPLY and the output, or with a negative
length the text of a refusal.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

REQUEST = struct.Struct("<6q")
"""Operation, type, rows, weights in a row, bytes of input, floats of importance."""
REPLY = struct.Struct("<q")
DESCRIBE, ENCODE, DECODE = range(3)
DESCRIPTION = struct.Struct("<qq?")
"""Weights in a block, bytes of a block, and whether the encoder requires an importance matrix."""
_FLOAT_DECODERS = {"f16": "ggml_fp16_to_fp32_row", "bf16": "ggml_bf16_to_fp32_row"}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._quantize = self._function(
            "ggml_quantize_chunk", c_size_t, c_int, *[c_void_p] * 2, *[c_int64] * 3, c_void_p
        )
        self._requires = self._function("ggml_quantize_requires_imatrix", c_bool, c_int)
        self._block = self._function("ggml_blck_size", c_int64, c_int)
        self._size = self._function("ggml_type_size", c_size_t, c_int)
        self._name = self._function("ggml_type_name", c_char_p, c_int)
        # Some builds fill their float16 tables here, and decode zeros without it.
        self._function("ggml_init", c_void_p, _InitParams)(_InitParams(2**16, None, False))

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(self._library, name)
        function.restype, function.argtypes = result, arguments
        return function

    def _decoder(self, name: str) -> Any:
        symbol = _FLOAT_DECODERS.get(name, f"dequantize_row_{name}")
        return self._function(symbol, None, c_void_p, c_void_p, c_int64) if hasattr(self._library, symbol) else None

    def describe(self, code: int, name: str) -> bytes:
        """Empty if the library lacks the type. Asking it about a number that it does not know would abort."""
        if self._decoder(name) is None or self._name(code).decode() != name:
            return b""
        return DESCRIPTION.pack(self._block(code), self._size(code), self._requires(code))

    def encode(self, code: int, rows: int, width: int, values: bytes, importance: bytes) -> bytes:
        out = ctypes.create_string_buffer(rows * width // self._block(code) * self._size(code))
        self._quantize(code, values, out, 0, rows, width, importance or None)
        return out.raw

    def decode(self, code: int, count: int, blocks: bytes) -> bytes:
        out = ctypes.create_string_buffer(4 * count)
        self._decoder(self._name(code).decode())(blocks, out, count)
        return out.raw


def serve(path: str) -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the library prints must not land among the replies

    def reply(payload: bytes, sign: int = 1) -> None:
        replies.write(REPLY.pack(sign * len(payload)) + payload)
        replies.flush()

    try:
        library = _Library(path)
    except (OSError, AttributeError) as error:
        reply(str(error).encode(errors="replace"), -1)
        return
    reply(b"")
    while head := requests.read(REQUEST.size):
        operation, code, rows, width, length, floats = REQUEST.unpack(head)
        data, importance = requests.read(length), requests.read(4 * floats)
        if operation == DESCRIBE:
            reply(library.describe(code, data.decode()))
        elif operation == ENCODE:
            reply(library.encode(code, rows, width, data, importance))
        else:
            reply(library.decode(code, rows * width, data))


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must leave no file in the user's folder
    serve(sys.argv[1])
