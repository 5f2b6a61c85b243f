"""Asks the transformers on the path what its config and processor classes take for an absent key. Prints JSON."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import json
import re
import sys
import warnings
from pathlib import Path

import transformers
from transformers import CONFIG_MAPPING, GenerationConfig, PretrainedConfig

MODELS = Path(transformers.__file__).with_name("models")
ROPE = "rope_parameters"
LITERAL = r"(None|True|False|-?[0-9][0-9_.e-]*|\"[\w-]*\")"
# Keys that are no field of the class, and that the class or the model looks for all the same.
LEGACY_KEY = re.compile(rf"kwargs\.(?:get|pop)\(\s*\"(\w+)\"(?:, {LITERAL}\))?")
OPTIONAL_KEY = re.compile(rf"(?:get|has)attr\(\s*(?:self\.)?\w*config, \"(\w+)\"(?:, {LITERAL}\))?")
READ_KEY = re.compile(r"config\.(\w+)")
DISCARDED_KEY = re.compile(r"(?<!\()\n +kwargs\.pop\([^()\n]*\)(?: +#.*)?(?=\n)")
IMPOSED_KEY = re.compile(r"^ {8}self\.(\w+)\.(\w+) = self\.\w+$", re.MULTILINE)
OPTIONAL_ROPE_KEY = re.compile(r"rope_parameters\.get\(\"(\w+)\", (\[[0-9, ]+\])\)")
TIED, TEXT = "tie_word_embeddings", "text_config"
MARK = 0.4375  # no class has this default, so it shows where a value ends up


def plain(value):
    """Give a value as JSON would."""
    return json.loads(json.dumps(value, default=str))


def literal(text):
    return ast.literal_eval(text) if text else None


def built(cls, **values):
    try:
        return plain(cls(**values).to_dict())
    except Exception:  # a class may refuse these values in any way, or need a package that is absent
        return None


def declared_defaults(cls):
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        return {each.name: None if each.default is dataclasses.MISSING else each.default for each in fields}
    parameters = inspect.signature(cls.__init__).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not inspect.Parameter.empty}


def varied(value):
    if isinstance(value, bool):
        return not value
    return value * 2 if isinstance(value, int | float) and value else None


def formula_of(key, samples, causes):
    """Find the arithmetic that gives `key` in every sample. `causes` are the keys that moved it."""
    base = samples[0]
    counts = [name for name in causes if type(base[name]) is int]
    candidates = [*causes]
    for first, second in itertools.permutations(counts, 2):
        candidates += [f"{first} // {second}", f"{first} + {second}", f"{first} * {second}"]
    if type(base[key]) is int:
        candidates += [f"{base[key] // base[name]} * {name}" for name in counts]
    if isinstance(items := base[key], list) and items and all(isinstance(item, str | int) for item in items):
        period = next(size for size in range(1, len(items) + 1) if items == cycle(len(items), *items[:size]))
        candidates += [f"cycle({name}, {', '.join(map(repr, items[:period]))})" for name in counts]
        for length, step in itertools.permutations(counts, 2):
            candidates.append(f"every({length}, {step}, {items[period - 1]!r}, {items[0]!r})")
    best = None
    for candidate in candidates:
        fits = [eval(candidate, {"cycle": cycle, "every": every}, sample) == sample[key] for sample in samples]
        # The formula is claimed only while the keys that it fails to follow keep their defaults.
        fixed = [name for name, fit in zip(causes, fits[1:], strict=True) if not fit]
        if fits[0] and len(fixed) < len(causes) and (best is None or len(fixed) < len(best[1])):
            best = candidate, fixed
    if best is None:
        return "unknown"
    guard = " and ".join(f"{name} == {base[name]!r}" for name in best[1])
    return f"{best[0]} if {guard} else unknown" if guard else best[0]


def cycle(length, *items):
    return [items[index % len(items)] for index in range(length)]


def every(length, step, last, other):
    return [other if (index + 1) % step else last for index in range(length)]


def derived_defaults(cls, given, instance, keys):
    """Double each number and turn each switch, to see which of `keys` follow it."""
    trials = {}
    for name, value in given.items():
        if (other := varied(value)) is not None and (result := built(cls, **{name: other})):
            trials[name] = {**result, **given, name: other}
    base = {**instance, **given}
    formulas = {}
    for key in keys:
        if causes := [name for name, trial in trials.items() if trial.get(key) != instance[key]]:
            formulas[key] = formula_of(key, [base, *({key: None, **trials[name]} for name in causes)], causes)
    return formulas


def rope_places(cls, names):
    """Find the places in `rope_parameters` to which each older key is moved."""
    places = {}
    for name in names:
        rope = (built(cls, **{name: MARK}) or {}).get(ROPE) or {}
        found = [[key] for key, value in rope.items() if value == MARK]
        for kind, nested in rope.items():
            found += [[kind, key] for key, value in nested.items() if value == MARK] if isinstance(nested, dict) else []
        if found and found != [[name]]:
            places[name] = found
    return places


def part_defaults(cls, parts):
    """Find the keys that a class fills in for a nested config that leaves them open."""
    found = {}
    for name, model_type in parts.items():
        alone = built(CONFIG_MAPPING[model_type]) if model_type in CONFIG_MAPPING else None
        nested = (built(cls, **{name: {"model_type": model_type}}) or {}).get(name) if alone else None
        if filled := {key: value for key, value in (nested or {}).items() if alone.get(key, 0) is None and value}:
            found[name] = filled
    return found


def renamed_keys(cls, older_keys, defaults):
    """Find the older keys whose value takes the place of one of the class's own."""
    found = {}
    for key, values in itertools.product(older_keys, ((False, True), (96, 192))):
        results = [built(cls, **{key: value}) or {} for value in values]
        takers = [own for own in defaults if tuple(result.get(own) for result in results) == values]
        if (
            len(takers) == 1
            and (built(cls, **{key: values[0], takers[0]: values[1]}) or {}).get(takers[0]) == values[0]
        ):
            found[key] = takers[0]
    return found


def tying(cls, parts):
    """Find when a class ties its head though the file says not to."""
    text_type = parts.get(TEXT, "")
    for when, is_text_tied in (("always", False), ("with_text", True)):
        text = {TEXT: {"model_type": text_type, TIED: is_text_tied}} if text_type in CONFIG_MAPPING else {}
        if (built(cls, **{TIED: False}, **text) or {}).get(TIED):
            return when
    return None


def config_classes(name, cls, base):
    """Yield a class's entry. A nested config that has no model type of its own gets one named for its place."""
    instance = built(cls)
    if instance is None:
        return
    default = cls()
    parts = {part: (instance.get(part) or {}).get("model_type", "") for part in default.sub_configs}
    for part, model_type in parts.items():
        nested = getattr(default, part, None)
        is_nameless = isinstance(nested, PretrainedConfig) and model_type not in CONFIG_MAPPING
        if is_nameless and (entries := dict(config_classes(f"{name}.{part}", type(nested), base))):
            parts[part] = f"{name}.{part}"
            yield from entries.items()
    saved_as = {"saved_as": cls.model_type} if name in CONFIG_MAPPING and cls.model_type != name else {}
    if entry := config_class(cls, base, instance, parts) | saved_as:
        yield name, entry


def config_class(cls, base, instance, parts):
    folder = Path(inspect.getfile(cls)).parent
    source = DISCARDED_KEY.sub("", inspect.getsource(cls))
    declared = plain(declared_defaults(cls))
    own = {key: value for key, value in declared.items() if key not in parts and key != "transformers_version"}
    legacy = {key: literal(text) for key, text in LEGACY_KEY.findall(source) if key not in parts}
    given = {key: value for key, value in {**legacy, **own}.items() if value is not None}
    filled = [key for key, value in own.items() if value is None and instance.get(key) is not None]
    open_keys = [key for key in filled if key != ROPE and key not in base]
    derived = derived_defaults(cls, given, instance, open_keys) if open_keys else {}
    defaults = {**own, **{key: instance[key] for key in filled}}
    defaults |= {key: instance[key] for key in base if key not in own and key in instance}
    rope_keys = rope_places(cls, sorted({"rope_theta", *(key for key in legacy if re.search("ro[pt]", key))}))

    code = "".join(path.read_text() for path in sorted(folder.glob("modeling_*.py")))
    optional = {key: literal(text) for key, text in sorted(OPTIONAL_KEY.findall(code))} | legacy
    known = {*declared, *parts, *cls.attribute_map, *base, "model_type"}
    optional = dict.fromkeys(key for key in READ_KEY.findall(code) if not hasattr(cls, key)) | optional
    older_keys = sorted(key for key in legacy if key not in known and key != "rope_scaling" and key[0] != "_")
    renamed = renamed_keys(cls, older_keys, [key for key in own if own[key] is not None])
    entry = {
        "defaults": {
            key: value for key, value in defaults.items() if key not in derived and base.get(key, ...) != value
        },
        "derived": derived,
        "aliases": dict(cls.attribute_map) | renamed,
        "filled": [key for key in open_keys if key not in derived],
        "ties": tying(cls, parts),
        "imposed": [[part, key] for part, key in IMPOSED_KEY.findall(source) if part in parts],
        "rope_optional": {key: literal(text) for key, text in OPTIONAL_ROPE_KEY.findall(code) if ROPE in own},
        "parts": parts,
        "part_defaults": part_defaults(cls, parts),
        "computed": sorted(
            key for key in instance if key not in known and key[0] != "_" and key != "transformers_version"
        ),
        "rope_keys": rope_keys,
        "legacy": [key for key in older_keys if key not in renamed],
        "optional": {key: value for key, value in optional.items() if key not in {*known, *renamed} and key[0] != "_"},
    }
    return {name: values for name, values in entry.items() if values}


def processor_classes():
    """Image processors keep their defaults in class attributes, and feature extractors in their signatures."""
    found = {}
    for path in sorted([*MODELS.glob("*/image_processing_pil_*.py"), *MODELS.glob("*/feature_extraction_*.py")]):
        try:
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        except Exception:  # it needs a package that is absent
            continue
        for name, cls in sorted(vars(module).items()):
            is_own = inspect.isclass(cls) and cls.__module__ == module.__name__
            if is_own and name.endswith(("ImageProcessorPil", "FeatureExtractor")) and (values := built(cls)):
                values |= {"default_to_square": cls.default_to_square} if hasattr(cls, "default_to_square") else {}
                settings = {key: value for key, value in values.items() if len(json.dumps(value)) < 400}
                found[name.removesuffix("Pil")] = {key: value for key, value in settings.items() if "_type" not in key}
    return found


def probe(model_types=None):
    """Probe the named model types, or else all of them and the processors too."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    base = plain(PretrainedConfig().to_dict())
    for stamp in ("transformers_version", "_name_or_path", "model_type"):
        base.pop(stamp, None)
    names = model_types or sorted(CONFIG_MAPPING.keys())
    configs = dict(entry for name in names for entry in config_classes(name, CONFIG_MAPPING[name], base))
    # Masks and caches look for some keys in any model's config.
    shared_code = "".join(MODELS.with_name(name).read_text() for name in ("masking_utils.py", "cache_utils.py"))
    generation = getattr(GenerationConfig, "_get_default_generation_params", dict)()
    return {
        "version": transformers.__version__,
        "base": base,
        "shared": {key: literal(text) for key, text in sorted(OPTIONAL_KEY.findall(shared_code))},
        "generation": plain(generation),
        "layer_types": getattr(transformers.configuration_utils, "_LEGACY_LAYER_TYPE_REMAP", {}),
        "configs": configs,
        "processors": {} if model_types else processor_classes(),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    json.dump(probe(sys.argv[1:]), sys.stdout)
