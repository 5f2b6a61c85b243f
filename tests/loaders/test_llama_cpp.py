"""Holds the facts of llama.cpp, and our verdicts on keys, to the real program, on a seeded sample of edits."""

import random

import numpy as np
import pytest

from tests.support import key_sweep
from tests.support.conversions import edit_gguf, read_gguf, unpack
from tests.support.tools import needs_llama

pytestmark = needs_llama
SAMPLE = 6


def runnable(tmp_path, family):
    """The converter's file, with a vocabulary of letters, and the checkpoint."""
    checkpoint = unpack("gguf", family, tmp_path)
    model = checkpoint / "model.gguf"
    rows = len(read_gguf(model)[1]["token_embd.weight"])
    tokens = ["<unk>", "<s>", "</s>", "\u2581", *"abcdefghijklmnopqrstuvwxyz"][:rows]
    edit_gguf(model, keys={"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens})
    return model, checkpoint


def behaviour(path):
    return key_sweep.behaviour(path, text="a bad cab faced a beach " * 2)


@pytest.mark.parametrize("family", ["mixtral", "gemma2", "granite"])
def test_an_edit_fails_if_it_does_harm_and_not_if_it_changes_nothing(tmp_path, family):
    model, checkpoint = runnable(tmp_path, family)
    sound = behaviour(model)
    assert sound is not None
    assert key_sweep.errors(model, checkpoint) == []
    file = key_sweep.File(model)
    for edit in random.Random(family).sample(list(file.edits()), SAMPLE):
        path = file.write(tmp_path / "edited.gguf", edit)
        edited = behaviour(path)
        verdicts = [bool(key_sweep.errors(path, source)) for source in (checkpoint, model)]
        if key_sweep.does_harm(sound, edited):
            assert verdicts == [True, True], edit
        elif edit.kind == "written out":
            assert np.array_equal(sound, edited), f"{edit} is not llama.cpp's default"
            assert verdicts == [False, False], edit


@pytest.mark.parametrize("family", ["qwen2moe", "stablelm", "mamba"])
def test_a_file_fails_alone_just_if_llama_cpp_refuses_it(tmp_path, family):
    model, _ = runnable(tmp_path, family)
    sound = model.read_bytes()
    keys, tensors = read_gguf(model)
    rng = random.Random(family)
    lost = [{"keys": {key: None}} for key in rng.sample([key for key in keys if key.startswith(family)], SAMPLE // 2)]
    lost += [{"tensors": {name: None}} for name in rng.sample(list(tensors), SAMPLE // 2)]
    for change in ({}, *lost):
        model.write_bytes(sound)
        edit_gguf(model, **change)
        assert bool(key_sweep.errors(model)) == (behaviour(model) is None), change
