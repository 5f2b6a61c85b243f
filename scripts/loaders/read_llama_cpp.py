"""Reads from llama.cpp's source which keys and tensors it asks for, for each architecture."""

import json
import re
from collections import ChainMap, Counter

from scripts.loaders import terms
from scripts.loaders.cpp_follower import Follower
from scripts.loaders.cpp_source import Source, text_of
from scripts.loaders.terms import LAYER, UNKNOWN, binary, both, call, choice, either, negation, written

# The GGUF type that llama.cpp demands for a variable of each type. An enum is read as a UINT32.
TYPES = {"uint32_t": "UINT32", "llama_pooling_type": "UINT32", "float": "FLOAT32", "bool": "BOOL"}
TYPES |= {"std::string": "STRING", "int": "INT32", "int32_t": "INT32", "llama_token": "INT32"}
FORMS = {"ml.get_key": "one", "ml.get_arr": "list", "ml.get_key_or_arr": "either", "ml.get_arr_n": "list"}
TOKEN_TYPES = "tokenizer.ggml.token_type_count"
FIXED_CALLS = {
    "vocab.n_tokens": ("name", "tokens"),
    "vocab.n_token_types": ("name", TOKEN_TYPES),
}
# A setting with a formula of more parts than this gets a name, which keeps the tensors' formulas short.
INLINE_PARTS = 10


class Reading(Follower):
    """One architecture's way through `load_hparams` and `load_arch_tensors`."""

    def __init__(self, source, constant):
        super().__init__(source, source.classes[constant])
        self.keys = {TOKEN_TYPES: {"type": "UINT32", "forms": ["one"], "read": True, "default": 0, "is_global": True}}
        self.targets = {}
        self.tensors = []
        self.refusals = []
        self.values |= {"arch": constant, "hparams.vocab_only": False, "ml.load_mtp": False}
        self.enter(source.method(self.owner, "load_hparams"), ChainMap(), [], False)
        if constant in source.encoders:
            self.values["hparams.causal_attn"] = False
        self.settings = dict(self.values)
        self.derived = {}
        for variable, value in self.settings.items():
            if variable.startswith("hparams.") and len(parts := list(terms.parts(value))) > INLINE_PARTS:
                self.derived[variable] = value
                self.values[variable] = ("item", variable, LAYER) if LAYER in parts else ("name", variable)
                self.float_names |= {variable} if self.is_float(value) else set()
        self.named = dict(self.values)
        self.enter(source.method(self.owner, "load_arch_tensors"), ChainMap(), [], False)

    def refuse(self, condition):
        is_followed = UNKNOWN not in terms.parts(condition)
        if not self.in_hparams and not terms.is_constant(condition) and is_followed and condition not in self.refusals:
            self.refusals.append(condition)

    def special(self, name, arguments):
        name = name.replace("ml->", "ml.")
        if name in FORMS:
            return self.read_key(name, *arguments)
        if name == "create_tensor":
            return self.ask_for_tensor(*arguments[-3:])
        if name == "tn":
            return self.tensor_name([self.expression(each) for each in arguments])
        if name in ("ml.get_weight", "ml.get_tensor_meta"):
            return self.presence(self.expression(arguments[0]))
        if name == "hparams.n_expert_used_max":
            key = "expert_used_count"
            return terms.replaced(self.lookup("hparams.n_expert_used_arr"), ("item", key, LAYER), call("most", key))
        if name == "llm_arch_is_recurrent":
            return self.values["arch"] in self.source.recurrent
        if name == "std::to_string":
            return call("str", self.expression(arguments[0]))
        if name in ("classifier_labels.size", "classifier_labels.empty"):
            size = call("count", "classifier.output_labels")
            return size if name.endswith("size") else binary("==", size, 0)
        return self.values["arch"] if name == "ml.get_arch" else FIXED_CALLS.get(name)

    def read_key(self, function, constant, target, *rest):
        spelling = self.source.names.get(text_of(constant))
        variable = self.variable(target)
        if spelling in (None, "tokenizer.ggml.tokens"):
            self.values[variable] = FIXED_CALLS["vocab.n_tokens"] if spelling else UNKNOWN
            return UNKNOWN
        key, kind, form = spelling.removeprefix("%s."), self.type_of(variable), FORMS[function]
        is_array = kind.startswith("std::") and kind != "std::string"
        numbers = [self.expression(each) for each in rest]
        length = numbers.pop(0) if form == "either" and is_array else None
        entry = self.keys.setdefault(key, {"forms": [], "read": False})
        entry["forms"] = sorted({*entry["forms"], *(["one", "list"] if form == "either" else [form])})
        entry["read"] = either(entry["read"], self.path)
        entry["required"] = either(entry.get("required", False), both(self.path, numbers[0] if numbers else True))
        entry["is_global"] = key == spelling
        if length is not None:
            entry["length"] = length
        before = self.lookup(variable)
        found = call("listed" if form == "list" else "given", key)
        if function == "ml.get_arr_n":
            self.values[variable] = choice(found, call("count", key), before)
            return found
        item_type = TYPES.get(re.sub(r"std::\w+<([\w:]+).*", r"\1", kind))
        if form != "list" and item_type:
            entry.setdefault("type", item_type)
        if item_type == "FLOAT32":
            self.float_names.add(key)
        self.targets.setdefault(key, variable)
        value = ("item", key, LAYER) if is_array else ("name", key)
        if form != "list" and "default" not in entry:
            entry["default"] = before
            self.values[variable] = value
        else:
            self.values[variable] = choice(found, value, before)
        return found

    def tensor_name(self, values):
        if not isinstance(values[0], str):
            return UNKNOWN
        suffixes = [each for each in values[1:] if isinstance(each, str)]
        indices = [each for each in values[1:] if not isinstance(each, str)]
        name = ".".join([self.source.names[values[0]], *suffixes])
        if "%d" in name and indices and terms.is_constant(indices[0]):
            name = name.replace("%d", str(indices[0]))
        is_followed = "%d" not in name or indices == [LAYER]
        return ("tensor", name.replace("%d", "N"), is_followed)

    @staticmethod
    def presence(name):
        if terms.is_constant(name) or name[0] != "tensor":
            return call("has", name)
        return call("has", name[1]) if name[2] else UNKNOWN

    def ask_for_tensor(self, name, shape, flags):
        name, flags = self.expression(name), self.expression(flags)
        if terms.is_constant(name) or name[0] != "tensor":
            self.tensors.append({"name": None})
            return UNKNOWN

        def flag(constant):
            return binary("&", flags, self.source.constants.get(constant, 0))

        sizes = [self.expression(each) for each in shape.named_children] if shape.type == "initializer_list" else []
        entry = {"name": name[1], "when": self.path if name[2] else UNKNOWN, "shape": sizes}
        entry["required"] = negation(flag("TENSOR_NOT_REQUIRED"))
        entry["skipped"] = negation(negation(flag("TENSOR_SKIP")))
        entry["any_shape"] = flag("TENSOR_ALLOW_RESHAPE") != 0
        if entry not in self.tensors:
            self.tensors.append(entry)
        return both(negation(entry["skipped"]), either(entry["required"], self.presence(name)))

    def effects(self, key):
        """Give the settings that a key ends up in: the field that it is read into, or else those that use it."""
        variable = self.targets.get(key)
        if variable is None:
            return []
        found = [self.named[variable]]
        if "#" in variable:
            fields = [name for name in self.settings if name.startswith("hparams.")]
            found = [self.named[name] for name in fields if key in terms.parts(self.settings[name])] or found
        return [] if found == [("name", key)] or found == [("item", key, LAYER)] else found

    def facts(self):
        keys = {key: {**entry, "sets": self.effects(key)} for key, entry in self.keys.items()}
        return {
            "keys": {
                key: _entry(entry, read=True, forms=["one"]) for key, entry in keys.items() if key != "general.name"
            },
            "derived": {name: written(value) for name, value in self.derived.items()},
            "tensors": [_entry(entry, when=True) for entry in self.tensors if entry["name"]],
            "refusals": [written(condition) for condition in self.refusals],
            "names_every_tensor": all(entry["name"] for entry in self.tensors),
        }


def _entry(values, **usual):
    """Write the formulas, and leave out what is usual: `usual`, or else false or empty."""
    entry = {}
    for name, value in values.items():
        if name != "default" and value == usual.get(name, [] if isinstance(value, list) else False):
            continue
        if name in ("shape", "sets"):
            value = [written(each) for each in value]
        entry[name] = value if name in ("name", "type", "forms", "shape", "sets") else written(value)
    return entry


def read(root, version):
    """Give the facts of every architecture. What most of them say of a key is written once, under `keys`."""
    source = Source(root)
    constants = [constant for constant in source.classes if constant != "LLM_ARCH_CLIP"]
    found = {source.names[constant]: Reading(source, constant).facts() for constant in constants}
    common = {}
    for key in found["llama"]["keys"]:
        if all(key in facts["keys"] for facts in found.values()):
            [(entry, _)] = Counter(json.dumps(facts["keys"][key]) for facts in found.values()).most_common(1)
            common[key] = json.loads(entry)
    for facts in found.values():
        facts["keys"] = {key: entry for key, entry in facts["keys"].items() if entry != common.get(key)}
    written_names = re.findall(
        r'"\{arch\}\.([\w.]+)"', (root / "gguf-py/gguf/constants.py").read_text(encoding="utf-8")
    )
    read_names = [name.removeprefix("%s.") for name in source.names.values() if name.startswith("%s.")]
    return {
        "version": version,
        "key_names": sorted({*written_names, *read_names}),
        "keys": common,
        "architectures": dict(sorted(found.items())),
    }
