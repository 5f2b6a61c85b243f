"""A small tokenizer of each algorithm, as a checkpoint's files and as the GGUF keys that it converts to."""

import json
import struct

import gguf

from tests.support.tokenizer_files import BYTE_LEVEL, DIGITS, template_processing
from validator.architectures.config import ModelConfig
from validator.bridges.gguf.tokenizer import compare_tokenizer
from validator.formats.gguf.checks.tokenizer import check_alone, compare_tokenizers
from validator.formats.gguf.format import GGUF
from validator.steps.side_files.folder import SideFiles
from validator.text.merging import to_byte_level

NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m['role'] }}\n{{ m['content'] }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
MERGES = ["h e", "t he", "Ġ the", "Ġ Ġ", "7 3", "Ċ Ċ", ". Ċ", "' s"]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def _added(tokens, texts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [{"id": tokens.index(text), "content": text, "special": True, **flags} for text in texts]


def byte_bpe(folder, merges=MERGES, unmerged=()):
    """Split as SmolLM2 does. It stops at two tokens, and llama.cpp knows neither by its spelling."""
    special = ["<|begin|>", "<|finish|>", "<|turn|>", "<|done|>"]
    pieces = [*to_byte_level(bytes(range(256))), *(merge.replace(" ", "") for merge in merges), *unmerged]
    tokens = [*pieces, *special]
    bos, eos, _, eot = range(len(pieces), len(tokens))
    pipeline = {
        "added_tokens": _added(tokens, special),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [DIGITS, BYTE_LEVEL]},
        "model": {"type": "BPE", "vocab": {text: index for index, text in enumerate(pieces)}, "merges": merges},
    }
    write_json(folder / "tokenizer.json", pipeline)
    write_json(folder / "tokenizer_config.json", {"bos_token": special[0], "eos_token": special[1]})
    write_json(folder / "generation_config.json", {"eos_token_id": [eos, eot]})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [NORMAL] * len(pieces) + [CONTROL] * len(special),
        "merges": merges,
        "bos_token_id": bos,
        "eos_token_id": eos,
        "eot_token_id": eot,
        "add_bos_token": False,
        "chat_template": TEMPLATE,
    }


def _field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def _sentencepiece(folder, name, pieces, algorithm, **normalizer):
    """Write the protobuf by hand. `normalizer` has add_dummy_prefix and remove_extra_whitespaces."""
    entries = (
        _field(1, text.encode()) + b"\x15" + struct.pack("<f", score) + bytes([0x18, kind])
        for text, score, kind in pieces
    )
    flags = bytes([0x18, normalizer["add_dummy_prefix"], 0x20, normalizer["remove_extra_whitespaces"]])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(
        b"".join(_field(1, entry) for entry in entries) + _field(2, bytes([0x18, algorithm])) + _field(3, flags)
    )
    return dict(zip(("tokens", "scores", "token_type"), map(list, zip(*pieces, strict=True)), strict=True))


def _scored(*texts):
    return [(text, -1.0 - rank, NORMAL) for rank, text in enumerate(texts)]


def piece_bpe(folder):
    """Like Gemma's, it puts no space before a text, and its special ids are not llama.cpp's defaults."""
    special = [("<pad>", 0.0, CONTROL), ("<end>", 0.0, CONTROL), ("<bos>", 0.0, CONTROL), ("<unk>", 0.0, UNKNOWN)]
    fallback = [(f"<0x{byte:02X}>", 0.0, BYTE) for byte in range(256)]
    pieces = [*special, *fallback, *_scored("he", "th", "▁t", "en", *"▁thendar")]
    keys = _sentencepiece(folder, "tokenizer.model", pieces, 2, add_dummy_prefix=False, remove_extra_whitespaces=False)
    write_json(folder / "tokenizer_config.json", {"bos_token": "<bos>", "eos_token": "<end>", "add_bos_token": True})
    flags = {"add_space_prefix": False, "add_bos_token": True, "add_eos_token": False}
    return {"model": "llama", **keys, "bos_token_id": 2, "eos_token_id": 1, "unknown_token_id": 3, **flags}


def unigram(folder):
    special = [("<pad>", 0.0, CONTROL), ("</s>", 0.0, CONTROL), ("<unk>", 0.0, UNKNOWN)]
    pieces = [*special, *_scored("▁", "▁the", "he", "en", *"thendar")]
    keys = _sentencepiece(folder, "spiece.model", pieces, 1, add_dummy_prefix=True, remove_extra_whitespaces=True)
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>", "unk_token": "<unk>", "add_eos_token": True})
    flags = {"add_space_prefix": True, "remove_extra_whitespaces": True, "add_bos_token": False}
    return {"model": "t5", **keys, "eos_token_id": 1, "unknown_token_id": 2, **flags}


def wordpiece(folder, lowercase=True):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    words = ["the", "The", "end", "river", "River", "cafe", "café", ".", ","]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join([*special, *words, "##s"]) + "\n", encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"do_lower_case": lowercase})
    tokens = [*special, *(f"▁{word}" for word in words), "s"]
    ids = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3, "mask_token_id": 0}
    return {"model": "bert", "tokens": tokens, "token_type": [CONTROL] * 4 + [NORMAL] * 10, **ids}


def with_bos(folder):
    pipeline = json.loads((folder / "tokenizer.json").read_text())
    write_json(folder / "tokenizer.json", {**pipeline, "post_processor": template_processing("<|begin|>")})


def write_gguf(path, keys, architecture="llama"):
    """Write a file that holds only a tokenizer. Keys lack their prefix, and None drops one."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if value is not None:
            is_id = type(value) is int and value >= 0
            name = f"tokenizer.{key}" if key.startswith("chat_template") else f"tokenizer.ggml.{key}"
            writer.add_key_value(
                name, value, gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value)
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def findings(model, source=None):
    """Check a GGUF file's tokenizer alone, and against a folder or another such file."""
    opened = [GGUF.open(path, path.parent) for path in (model, source) if path and path.is_file()]
    try:
        found, undone = [], None
        if len(opened) == 2:
            found, undone = compare_tokenizers(opened[1].metadata, opened[0].metadata)
        elif source:
            found, undone = compare_tokenizer(opened[0].metadata, SideFiles(source, source), ModelConfig({}))
        return [*check_alone(opened[0], has_source=bool(source)), *found], undone
    finally:
        for each in opened:
            each.close()


def said(model, source=None):
    """The severity, rule and key of each error and warning."""
    found = (each for each in findings(model, source)[0] if each.severity != "note")
    return {(each.severity, each.rule, each.subject.removeprefix("tokenizer.").removeprefix("ggml.")) for each in found}


def messages(model, source=None):
    return "\n".join(each.message for each in findings(model, source)[0])
