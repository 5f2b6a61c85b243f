"""A small byte-level BPE tokenizer, in the files that transformers 4 saves."""

import json

SPECIAL = ["<pad>", "<s>", "</s>"]
PIECES = ["a", "b", "c", "Ġ", "ab", "abc", "Ġa"]
MERGES = [["a", "b"], ["ab", "c"], ["Ġ", "a"]]
TOKENS = [*SPECIAL, *PIECES, "<|end|>"]
TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"

DIGITS = {"type": "Digits", "individual_digits": True}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
ADDED = [{"id": TOKENS.index(text), "content": text, "special": True} for text in (*SPECIAL, "<|end|>")]
MODEL = {"type": "BPE", "vocab": {token: index for index, token in enumerate(TOKENS[:-1])}, "merges": MERGES}
PIPELINE = {
    "version": "1.0",
    "truncation": None,
    "added_tokens": ADDED,
    "normalizer": None,
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [DIGITS, BYTE_LEVEL]},
    "post_processor": None,
    "decoder": BYTE_LEVEL,
    "model": MODEL,
}


def template_processing(*leading):
    pieces = [{"SpecialToken": {"id": token, "type_id": 0}} for token in leading]
    return {"type": "TemplateProcessing", "single": [*pieces, {"Sequence": {"id": "A", "type_id": 0}}]}


def save(folder):
    folder.mkdir(parents=True, exist_ok=True)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    options = {**special, "chat_template": TEMPLATE, "model_max_length": 64, "tokenizer_class": "GPT2Tokenizer"}
    (folder / "tokenizer.json").write_text(json.dumps(PIPELINE))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
