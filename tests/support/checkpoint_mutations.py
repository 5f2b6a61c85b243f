"""Random damage to a checkpoint's header, index, config and data, for the seeded tests and for the fuzzer."""

import json

from tests.support.checkpoints import FIXTURES

INDEX = "model.safetensors.index.json"
SHARD = "model-00001-of-00001.safetensors"
QUANTIZED = sorted(path.parent.name for path in FIXTURES.glob("*/config.json") if path.parent.name != "source")
VALUES = (
    *(None, True, False, 0, 1, -1, 2, 3, 4, 7, 8, 16, 31, 32, 64, 96, 2**31, 2**63, 2**64, 10**400, 0.5, float("nan")),
    *("", "x", "re:(", "re:(a*)*$", "re:.*", "*", "[", "\ud800", "../x.safetensors", "/dev/zero", "\0.safetensors"),
    *(
        "BF16",
        "F16",
        "F32",
        "F64",
        "I8",
        "U8",
        "I32",
        "U32",
        "I64",
        "F4",
        "F6_E2M3",
        "F8_E4M3",
        "F8_E8M0",
        "C64",
        "BOOL",
    ),
    *(
        "gptq",
        "gptq_v2",
        "awq",
        "quark",
        "fp8",
        "mlx",
        "bitsandbytes",
        "auto-round",
        "compressed-tensors",
        "gemma",
        "gpt2",
    ),
    *("tensor", "channel", "group", "block", "dense", "pack-quantized", "per_channel", "per_tensor", "int8", "float"),
    *(
        [],
        [[]],
        [0],
        [0, 0],
        [1, 1],
        [0, 2**62],
        [2**62, 0, 2**62],
        [1] * 33,
        ["Linear"],
        [None],
        {},
        {"": {}},
        {"bits": []},
    ),
)
KEYS = ("sym", "desc_act", "actorder", "dynamic", "bits", "group_size", "ignore", "text_config", "kv_cache_scheme")
SAME_WIDTH = (("BF16", "F16", "I16"), ("I32", "U32", "F32"), ("I8", "U8", "F8_E4M3", "F8_E8M0", "BOOL"), ("I64", "F64"))
PARTS = (
    "weight",
    "qweight",
    "bias",
    "scales",
    "weight_scale",
    "weight_packed",
    "g_idx",
    "input_scale",
    "weight.absmax",
)


class Mutant:
    """A fixture in memory. `pick(n)` gives a number below n, and decides everything."""

    def __init__(self, name, pick):
        self.pick = pick
        content = (FIXTURES / name / "model.safetensors").read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        self.header = json.loads(content[8:start])
        self.header.pop("__metadata__", None)
        self.data = bytearray(content[start:])
        self.config = json.loads((FIXTURES / name / "config.json").read_text())
        self.recipe = b"".join(path.read_bytes() for path in (FIXTURES / name).glob("recipe.yaml"))
        self.index_edits = 0
        self.byte_edits = 0

    def choose(self, options):
        return options[self.pick(len(options))]

    def mutate(self):
        edits = (self._declaration, self._declaration, self._config, self._header, self._tensor, self._tensor)
        self.choose((*edits, self._values, self._index, self._bytes))()

    def _edit_json(self, node):
        """Walk down to some value, and replace it, delete it or give it a sibling."""
        while node:
            key = self.choose(list(node) if isinstance(node, dict) else range(len(node)))
            if isinstance(node[key], dict | list) and node[key] and self.pick(6):
                node = node[key]
                continue
            value = json.loads(json.dumps(self.choose(VALUES)))
            action = self.pick(6)
            if action == 0:
                del node[key]
            elif action == 1 and isinstance(node, dict):
                node[self.choose(KEYS)] = value
            else:
                node[key] = value
            return

    def _declaration(self):
        declaration = self.config.get("quantization_config")
        self._edit_json(declaration if isinstance(declaration, dict) else self.config)

    def _config(self):
        self._edit_json(self.config)

    def _header(self):
        self._edit_json(self.header)

    def _some_tensor(self):
        name = self.choose(list(self.header) or [""])
        match self.header.get(name):
            case {"dtype": str(), "shape": list(shape), "data_offsets": [int(), int()]} as entry:
                if all(type(size) is int for size in shape):
                    return name, entry
        return name, None

    def _tensor(self):
        """Change a tensor so that the file stays well-formed, which lets the change reach the decoders."""
        name, entry = self._some_tensor()
        if entry is None:
            return
        shape = entry["shape"]
        action = self.pick(5)
        if action == 0:
            entry["dtype"] = self.choose(next((kin for kin in SAME_WIDTH if entry["dtype"] in kin), ["U8"]))
        elif action == 1:
            entry["shape"] = self.choose(
                [shape[::-1], [1, *shape], [*shape, 1], [2, *(size // 2 for size in shape[:1]), *shape[1:]]]
            )
        elif action == 2:
            entry["shape"] = self.choose([[0], [0, *shape[1:]], [*shape[:1], 0], [2**62, 0]])
            entry["data_offsets"][1] = entry["data_offsets"][0]
        elif action == 3:
            self.header[f"{name.rpartition('.')[0]}.{self.choose(PARTS)}"] = self.header.pop(name)
        else:
            other = self.choose(list(self.header))
            self.header[name], self.header[other] = self.header[other], self.header[name]

    def _values(self):
        _, entry = self._some_tensor()
        if entry:
            start, stop = entry["data_offsets"]
            length = len(self.data[start:stop][: self.choose((1, 8, 10**6))])
            self.data[start:stop] = (
                bytes([self.choose((0, 0x7F, 0x80, 0xFF, 0x31))]) * length + self.data[start:stop][length:]
            )

    def _index(self):
        self.index_edits += 1

    def _bytes(self):
        self.byte_edits += 1

    def write(self, folder):
        index = {"metadata": {}, "weight_map": dict.fromkeys(self.header, SHARD)}
        for _ in range(self.index_edits):
            self._edit_json(index)
        header = json.dumps(self.header).encode()
        files = {
            SHARD: len(header).to_bytes(8, "little") + header + self.data,
            INDEX: json.dumps(index).encode(),
            "config.json": json.dumps(self.config).encode(),
            "recipe.yaml": self.recipe,
        }
        for _ in range(self.byte_edits):
            name = self.choose(list(files))
            content = files[name]
            at = self.pick(min(len(content), len(header) + 16) + 1)
            files[name] = content[:at] + (bytes([self.pick(256)]) + content[at + 1 :] if self.pick(4) else b"")
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return folder


def check_mutant(folder, pick):
    """Damage a checkpoint, and check it with its source, alone, or as the source. Any exception is a bug."""
    from validator.engine import check_pairs
    from validator.settings import Pair, QuantConfig, Settings

    name = QUANTIZED[pick(len(QUANTIZED))]
    role = pick(5)
    mutant = Mutant("source" if role == 0 else name, pick)
    for _ in range(1 + pick(3)):
        mutant.mutate()
    mutant.write(folder)
    settings = Settings(QuantConfig(exclude=("*norm*", "lm_head")[: 2 * pick(2)]), targets=("vllm",) * pick(2))
    sides = {0: (FIXTURES / name, folder), 1: (FIXTURES / "ct_w4a16", folder), 2: (folder, None)}
    report = check_pairs([Pair(*sides.get(role, (folder, FIXTURES / "source")), settings)])
    json.dumps(report.to_dict(), allow_nan=False)
    return report
