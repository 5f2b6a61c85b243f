"""Random damage to the config, tokenizer and other side files of a pair, for the seeded test and for the fuzzer."""

import copy
import json
import shutil

from tests.support import checkpoint_mutations, checkpoints, conversions, tokenizer_files
from validator.engine import check_pairs
from validator.report import StepName
from validator.settings import Pair

STEPS = (StepName.INTEGRITY, StepName.AUXILIARY, StepName.METADATA, StepName.WEIGHTS)
ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 32, "mscale": 1.0}
VALUES = (
    *checkpoint_mutations.VALUES,
    *(float("inf"), 1e-320, -1e308, "<s>", "{{", "{% for a in range(99999) %}{{ a }}{% endfor %}", "{{ 1 // 0 }}"),
    *("yarn", "llama3", "longrope", "linear", "BPE", "WordPiece", "Unigram", "Metaspace", "Split", "Sequence", "bert"),
    *(ROPE, {"type": "Split", "pattern": {"Regex": "("}}, {"content": 1}, [{"name": "default", "template": 1}]),
)
KEYS = (
    *("rope_scaling", "rope_parameters", "rope_theta", "sliding_window", "layer_types", "text_config", "head_dim"),
    *("eos_token_id", "add_bos_token", "chat_template", "added_tokens_decoder", "type", "model_type", "architectures"),
)
FURTHER_FILES = {
    "generation_config.json": {"eos_token_id": [2, 10], "bos_token_id": 1, "temperature": 0.7},
    "genai_config.json": {"model": {"eos_token_id": 2, "vocab_size": 11, "decoder": {"filename": "model.onnx"}}},
    "preprocessor_config.json": {"size": {"height": 8, "width": 8}, "image_mean": [0.5, 0.5, 0.5], "do_resize": True},
    "added_tokens.json": {"<|end|>": 10},
    "vocab.json": tokenizer_files.MODEL["vocab"],
    "modules.json": [{"idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "word_embedding_dimension": 32},
    "chat_template.jinja": tokenizer_files.TEMPLATE.encode(),
    "merges.txt": b"#version: 0.2\na b\nab c\n",
    "vocab.txt": "\n".join(tokenizer_files.TOKENS).encode(),
    "tokenizer.model": b"\n\x0c\n\x03<s>\x15\0\0\0\0\x18\x03\n\x08\n\x01a\x15\0\0\x80\xbf\x12\x02\x18\x02",
}


class Pairs:
    """A sound pair of each route, whose side files are written anew for each mutant."""

    def __init__(self, folder):
        self.routes = [self._lay_out(folder / "checkpoint", checkpoints.FIXTURES / "source", None)]
        for archive, family, name in (
            *(("gguf", family, "model.gguf") for family in ("llama3", "bert", "gemma2")),
            *(("onnx", family, "optimum.onnx") for family in ("llama", "bert")),
        ):
            unpacked = conversions.unpack(archive, family, folder / archive)
            self.routes.append(self._lay_out(folder / f"{archive}-{family}", unpacked, name))
        tokenizer_files.save(folder / "tokenizer")
        self.files = {file.name: json.loads(file.read_text()) for file in sorted((folder / "tokenizer").iterdir())}

    @staticmethod
    def _lay_out(folder, origin, name):
        origins = {folder / "source": origin, folder / "model": origin if name else checkpoints.FIXTURES / "ct_w4a16"}
        configs = {}
        for (side, place), weights in zip(origins.items(), ("model.safetensors", name), strict=True):
            side.mkdir(parents=True)
            shutil.copy(place / (weights or "model.safetensors"), side)
            configs[side] = json.loads((place / "config.json").read_text())
        return Pair(folder / "model" / (name or ""), folder / "source"), configs

    def check_mutant(self, pick):
        """Damage the side files of one side or of both, and check the pair. Any exception is a bug."""
        pair, configs = choose(pick, self.routes)
        shared = self.files | dict(choose(pick, list(FURTHER_FILES.items())) for _ in range(3))
        sides = {side: copy.deepcopy({"config.json": config, **shared}) for side, config in configs.items()}
        for _ in range(1 + pick(4)):
            files = choose(pick, list(sides.values()))
            name = choose(pick, ["config.json", *files])
            files[name] = mutated(pick, files[name])
            if name != "config.json" and not pick(3):
                for other in sides.values():
                    other[name] = copy.deepcopy(files[name])
        for side, files in sides.items():
            for name in (*FURTHER_FILES, *files):
                write(side / name, files.get(name))
        report = check_pairs([pair], only=STEPS)
        json.dumps(report.to_dict(), allow_nan=False)
        return report


def choose(pick, options):
    return options[pick(len(options))]


def mutated(pick, value):
    if isinstance(value, bytes):
        at = pick(len(value) + 1)
        return value[:at] + bytes([pick(256)]) * choose(pick, (0, 1, 1, 500)) + value[at + choose(pick, (0, 1, 99)) :]
    if not pick(24):
        return mutated(pick, json.dumps(value).encode())
    return edited(pick, value)


def edited(pick, value):
    """Replace, drop or add one value somewhere inside."""
    if not (value and isinstance(value, dict | list) and pick(16)):
        return copy.deepcopy(choose(pick, VALUES))
    key = choose(pick, list(value) if isinstance(value, dict) else range(len(value)))
    match pick(6):
        case 0:
            del value[key]
        case 1 if isinstance(value, dict):
            value[choose(pick, KEYS)] = edited(pick, dict(ROPE) if pick(2) else None)
        case _:
            value[key] = edited(pick, value[key])
    return value


def write(path, content):
    """None removes the file."""
    path.unlink(missing_ok=True)
    if content is not None:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
