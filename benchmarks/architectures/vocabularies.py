"""Toy tokenizers, one of each kind that the converter asks for."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

SIZE = 384
TEXT = "Ships leave the harbour at dawn, 12 of them, and return with 340 fish. " * 2
_CORPUS = [TEXT, "The quick brown fox jumps over the lazy dog; yes or no? A user asks, the assistant answers 56789!"]
_TEMPLATE = (
    "{%% for m in messages %%}%(start)s{{ m.role }}\n{{ m.content }}%(end)s\n{%% endfor %%}"
    "{%% if add_generation_prompt %%}%(start)sassistant\n{%% endif %%}"
)


def _describe(folder: Path, tokenizer_class: str, **settings: Any) -> None:
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class, **settings}))


def _byte_level(folder: Path, *, template: str = "") -> dict[str, int]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    first = tokenizer.get_vocab_size()
    # The converters of GLM and Solar look the later ones up by name.
    special = "<|endoftext|> <|im_start|> <|im_end|> <|user|> <|observation|> [gMASK] <|startoftext|> <unk>"
    tokenizer.add_special_tokens(special.split())
    if template:
        ends = [("<|endoftext|>", first), ("<|im_end|>", first + 2)]
        tokenizer.post_processor = processors.TemplateProcessing(template, None, ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    chat = _TEMPLATE % {"start": "<|im_start|>", "end": "<|im_end|>"}
    _describe(folder, "PreTrainedTokenizerFast", chat_template=chat, **tokens)
    return {"bos_token_id": first, "eos_token_id": first + 2, "pad_token_id": first}


def _older_byte_level(folder: Path) -> dict[str, int]:
    """DeepSeek V3.2's converter asks for `add_bos_token`, which transformers 5 forgets if there is a tokenizer.json."""
    from tokenizers import Tokenizer

    ids = _byte_level(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    (folder / "tokenizer.json").unlink()
    tokenizer.model.save(str(folder))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["tokenizer_class"]
    added = {
        number: {"content": each.content, "special": True}
        for number, each in tokenizer.get_added_tokens_decoder().items()
    }
    _describe(folder, "GPT2Tokenizer", add_bos_token=True, added_tokens_decoder=added, **settings)
    return ids


def _train_pieces(path: Path, **options: Any) -> None:
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    path.write_bytes(model.getvalue())


def _sentencepiece(folder: Path, *, prefix: bool = True) -> dict[str, int]:
    _train_pieces(
        folder / "tokenizer.model",
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefix,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
    )
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tokenizer_class = "LlamaTokenizer" if prefix else "GemmaTokenizer"
    _describe(folder, tokenizer_class, add_bos_token=True, add_eos_token=False, **tokens)
    return {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}


def _byte_fallback(folder: Path, *, prefix: bool = False) -> dict[str, int]:
    """Gemma 4's: SentencePiece's BPE, but only as tokenizer.json."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers

    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    special = ["<pad>", "<eos>", "<bos>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 256 - len(special), show_progress=False)
    trained.train_from_iterator(_CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), trained.normalizer]
    tokenizer.normalizer = normalizers.Sequence(steps) if prefix else trained.normalizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    _describe(folder, "PreTrainedTokenizerFast", **{f"{token[1:-1]}_token": token for token in special})
    return {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}


def _wordpiece(folder: Path) -> dict[str, int]:
    from tokenizers import BertWordPieceTokenizer

    characters = sorted(set("".join(_CORPUS).lower()) - {" "})
    words = sorted({word for word in TEXT.lower().split() if word.isalpha()} - set(characters))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *characters, *(f"##{each}" for each in characters), *words]
    tokens += [f"[unused{number}]" for number in range(SIZE - len(tokens))]
    BertWordPieceTokenizer({token: number for number, token in enumerate(tokens)}).save(str(folder / "tokenizer.json"))
    _describe(folder, "BertTokenizer", do_lower_case=True, **{f"{each[1:-1].lower()}_token": each for each in special})
    return {"pad_token_id": 0}


def _t5(folder: Path) -> dict[str, int]:
    _train_pieces(folder / "spiece.model", vocab_size=SIZE, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    _describe(folder, "T5Tokenizer", eos_token="</s>", pad_token="<pad>", unk_token="<unk>", extra_ids=0)
    return {"eos_token_id": 1, "pad_token_id": 0, "decoder_start_token_id": 0}


def _xlm_roberta(folder: Path) -> dict[str, int]:
    _train_pieces(folder / "sentencepiece.bpe.model", vocab_size=SIZE - 2)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    _describe(folder, "XLMRobertaTokenizer", add_bos_token=True, add_eos_token=True, **tokens)
    return {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}


# Each writes its files into a folder, and gives the ids that config.json should name.
WRITERS: dict[str, Callable[[Path], dict[str, int]]] = {
    "byte-level": _byte_level,
    "sentencepiece": _sentencepiece,
    "vocab.json with BOS": _older_byte_level,
    "byte-level with BOS and EOS": partial(_byte_level, template="<|endoftext|> $A <|im_end|>"),
    "gemma": partial(_sentencepiece, prefix=False),
    "byte-fallback": _byte_fallback,
    "byte-fallback with a leading space": partial(_byte_fallback, prefix=True),
    "wordpiece": _wordpiece,
    "t5": _t5,
    "xlm-roberta": _xlm_roberta,
}
