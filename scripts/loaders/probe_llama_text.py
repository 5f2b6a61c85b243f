"""Asks llama.cpp's programs how they read a tokenizer and a chat template.

llama-tokenize is given small files that hold only a vocabulary, and llama-debug-template-parser one template at a time.
The source of a later release says which names to try, and which of those that the programs refuse have come since.
"""

import json
import os
import re
import string
import subprocess
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

import gguf

from scripts.loaders.jinja_snippets import SNIPPETS
from validator.formats.gguf.tokenizer import ALGORITHMS
from validator.text.merging import to_byte_level
from validator.text.syntax import constructs, parse
from validator.text.worker import environment

PREFIX = Path(os.environ.get("LLAMA_CPP_PREFIX", Path(__file__).parents[2] / ".tools"))
KEY = "tokenizer.ggml."
BYTES = list(to_byte_level(bytes(range(256))))
SEPARATOR = "<|probe|>"
NORMAL, CONTROL = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
# Texts as people write them come first, as a finding shows the first that tells two tokenizers apart.
PROBES = [
    *("It costs 12 euros", "in 1987 or 2025", "1234567890", "about 3.14159", "12,345,678", "x86_64 v2", "a1b22c333"),
    *("don't, it's", "I'm, we'll", "you've, I'd", "they're", "DON'T, IT'S", "WE'LL", "'tis", "say 'so'", "l'amour"),
    *("Hello, world!", "Wait... what?!", "camelCaseName", "HTTPServer", "snake_case", "well-known", "one two three"),
    *("One.\nTwo", "One.\n\nTwo", "One:\r\nTwo", "a\n\n\nb", "a \n b", "a  \n  b", "a\n\n  b", "a \r\n\r\nb"),
    *("end.\n", "a  b", "a   b", "a     b", "a" + " " * 12 + "b", "a\tb", "a\t\tb", "a \tb", "x =  1", "\n    12"),
    *("a\t1", " a", "a ", "a  ", "a \n", "f(x);\n}", "a[0] += 1;", "x = (y)", "{\n  \"a\": 1", "*/\n// a", ">\n/b"),
    *("a ...\n\n", "http://a.b/c", "$5 + 10%", "<b>a</b>", "`a`", "a -> b", "a == -1", "1 . 2", "a , b"),
    *("  (a)", "a  ."),
    *(f"a{mark}b {mark}1{mark}{mark}\n" for mark in string.punctuation),
    *(f"({mark}) {mark}." for mark in string.punctuation),
    *("".join(three) for three in product("aA1 \n.'", repeat=3)),
    *("Café à l'été", "ÉCOLE élève", "éÉé", "cafe\u0301s", "Привет, Мир", "приВет", "Việt Nam", "ǅa ʰa"),
    *("你好\uff0c世界。", "a你好b", "你好 世界", "3月14日", "ひらがなカナ漢", "안녕 하세요", "a한b"),
    *("नमस्ते जी", "สวัสดี", "مرحبا، بك"),
    *("\u0661\u0662\u0663\u0664", "½ x² Ⅷ", "a\u00a0b", "a\u3000\u3000b"),
    *("“a” — b…", "it\u2019s", "a 😀😀b", "€5 ©a", "a→b"),
]  # fmt: skip
SCALARS = {"BOOL": True, "UINT32": 1, "INT32": 1, "UINT64": 1, "FLOAT32": 1.0, "STRING": "default"}
ROLES = {"BOS": "bos_token", "EOS": "eos_token", "UNK": "unk_token", "SEP": "sep_token", "PAD": "pad_token"}


def run(program, *arguments, text=""):
    call = [PREFIX / "bin" / program, *arguments]
    variables = {**os.environ, "GGML_NO_BACKTRACE": "1"}  # or each abort starts a debugger
    done = subprocess.run(call, input=text.encode(), capture_output=True, timeout=120, env=variables)
    return done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def tokenize(keys, text, *flags):
    """Give the ids and the log, or None if llama.cpp refuses the keys. A value may be a pair with its type."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocabulary.gguf")
        writer = gguf.GGUFWriter(path, "llama")
        for key, value in keys.items():
            usual = gguf.GGUFValueType.UINT32 if type(value) is int else None
            content, kind = value if isinstance(value, tuple) else (value, usual or gguf.GGUFValueType.get_type(value))
            writer.add_key_value(KEY + key, content, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        status, ids, log = run("llama-tokenize", "-m", path, "--stdin", "--no-escape", "--ids", *flags, text=text)
    return None if status else (json.loads(ids), log)


def small(model, extra=(), **keys):
    """The keys of a vocabulary that every algorithm can use."""
    tokens = [*BYTES, "\n", "\u2581", "\u2581a", "ab", "bc", *extra]
    types = [int(NORMAL)] * (len(tokens) - len(extra)) + [int(CONTROL)] * len(extra)
    return {"model": model, "tokens": tokens, "token_type": types, "merges": ["b c"], **keys}


def defaults(model, **keys):
    """What llama.cpp does for a model and a pre-tokenizer if no other key says so; None if it refuses them."""
    plain = tokenize(small(model, **keys), "a", "--no-bos")
    if plain is None:
        return None
    found = re.findall(r"print_info: (\w+) token += (\d+)", plain[1])
    roles = {ROLES[name]: int(index) for name, index in found if name in ROLES}
    marked = {"bos_token_id": 1, "eos_token_id": 2, "seperator_token_id": 3, **keys}

    def ids(text="a", **flags):
        return tokenize(small(model, **marked, **flags), text)[0]

    tokens = small(model)["tokens"]
    merged = {key: value for key, value in small(model, **keys).items() if key != "merges"}
    return {
        "roles": roles,
        "adds_bos": ids()[0] == 1,
        "forces_bos": ids(add_bos_token=False)[0] == 1,
        "adds_eos": ids(add_bos_token=True)[-1] == 2,
        "leading_space": ids() == ids(add_space_prefix=True) != ids(add_space_prefix=False),
        "ignores_merges": model == "gpt2" and tokens.index("ab") in ids("ab"),
        "needs_merges": tokenize(merged, "a") is None,
        "is_byte_level": model == "gpt2" and tokens.index(to_byte_level(b" ")) in ids("a b"),
    }


@cache
def every_word():
    """Tokens and merges with which any part of any probe becomes one token, so that the ids show the words."""
    spelt = [to_byte_level(probe.encode()) for probe in PROBES]
    words = sorted({text[start:stop] for text in spelt for stop in range(len(text) + 1) for start in range(stop - 1)})
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))]
    tokens = [SEPARATOR, *BYTES, *words]
    return {"tokens": tokens, "token_type": [int(CONTROL)] + [int(NORMAL)] * (len(tokens) - 1), "merges": merges}


def splits(name):
    """For each probe, a hexadecimal number whose bit n is set if a word starts at byte n."""
    keys = {"model": "gpt2", "pre": name, "add_bos_token": False, **every_word()}
    ids, _ = tokenize(keys, SEPARATOR.join(PROBES))
    masks, start = [0], 0
    for index in ids:
        if index == 0:
            masks.append(0)
            start = 0
        else:
            masks[-1] |= 1 << start
            start += len(keys["tokens"][index])
    assert len(masks) == len(PROBES)
    return " ".join(f"{mask:x}" for mask in masks)


def pre_tokenizer(name):
    found = defaults("gpt2", pre=name)
    if found and found["is_byte_level"]:
        found["splits"] = splits(name)
    return found


def stops_by_spelling(candidates):
    def stops(text):
        return f"'{text}'" in "".join(re.findall(r"EOG token .*", tokenize(small("gpt2", [text]), "a")[1]))

    return [text for text in candidates if text not in BYTES and stops(text)]


def special_by_spelling(candidates):
    """The tokens that llama.cpp matches whole although the file calls them normal."""

    def is_matched(text):
        keys = small("gpt2", [text])
        keys["token_type"][-1] = int(NORMAL)
        return tokenize(keys, text)[0] == [len(keys["tokens"]) - 1]

    return [text for text in candidates if is_matched(text)]


def stopping_keys(keys):
    def stops(key):
        return "EOG token             = 70 " in tokenize(small("gpt2", **{key: 70}), "a")[1]

    return [key for key in keys if key.endswith("_token_id") and stops(key)]


def key_types(keys):
    """The types that each key of one value may have. A key that may have any is not read."""
    accepted = {}
    for key in keys:
        samples = {**SCALARS, "STRING": "llama"} if key == "model" else SCALARS
        typed = {name: small("llama") | {key: (value, gguf.GGUFValueType[name])} for name, value in samples.items()}
        names = [name for name, each in typed.items() if tokenize(each, "a")]
        if 0 < len(names) < len(SCALARS):
            accepted[key] = names
    return accepted


def is_rendered(snippet):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "template.jinja")
        path.write_text("{% for message in messages %}{{ message.content }}{% endfor %}" + snippet)
        # Its log is often cut short at exit, so only the status counts.
        return run("llama-debug-template-parser", path, "--output=analysis", "--no-tools")[0] == 0


def lacking_constructs():
    """Name what the snippets that llama.cpp cannot render have, and those that it can have not."""
    working, failing = set(), []
    for snippet in SNIPPETS:
        environment().from_string(snippet).render()
        used = list(constructs(parse(snippet)))
        working.update(used) if is_rendered(snippet) else failing.append(used)
    # The first is the most general: of a filter that is lacking, its forms need no mention.
    return sorted({next(name for name in used if name not in working) for used in failing if set(used) - working})


def later_names(source, known):
    """Read the names that the programs refuse, each with a known one that has the same patterns, if there is one."""
    kinds = {}
    for condition, kind, rest in re.findall(
        r"if \(([^{}]*tokenizer_pre ==[^{}]*)\{\s*pre_type = (\w+);([^}]*)", source
    ):
        flags = {"ignores_merges": "ignore_merges = true" in rest, "adds_bos": "add_bos = true" in rest}
        flags["is_byte_level"] = "escape_whitespaces = true" not in rest
        kinds |= dict.fromkeys(re.findall(r'"([^"]+)"', condition), (kind, flags))
    cases = [re.findall(r"\w+_PRE_TYPE_\w+", run) for run in re.findall(r"(?:case \w+_PRE_TYPE_\w+:\s*)+", source)]
    later = {}
    for name, (kind, flags) in kinds.items():
        if name not in known:
            alike = next((group for group in cases if kind in group), [kind])
            twin = next((other for other in known if kinds.get(other, [None])[0] in alike), None)
            later[name] = {**known[twin or "default"], **flags, "is_later": True}
            if twin is None or not flags["is_byte_level"]:
                later[name].pop("splits", None)
    return later


def version():
    package = next((PREFIX / "conda-meta").glob("llama.cpp-*.json"), None)  # its builds do not know their number
    return "b" + (
        package.name.split("-")[1] if package else re.search(r"version: (\d+)", run("llama-cli", "--version")[2])[1]
    )


def probe(source_folder, source_version):
    source = (source_folder / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    keys = re.findall(rf'"{KEY}([\w.]+)"', (source_folder / "src/llama-arch.cpp").read_text(encoding="utf-8"))

    def compared_with(variable):
        return list(dict.fromkeys(re.findall(rf'{variable} == "([^"]+)"', source)))

    tried = {name: pre_tokenizer(name) for name in compared_with("tokenizer_pre")}
    known = {name: found for name, found in tried.items() if found}
    names = {**known, **later_names(source, known)}
    tables = list(dict.fromkeys(found["splits"] for found in names.values() if "splits" in found))
    for found in names.values():
        if "splits" in found:
            found["splits"] = tables.index(found["splits"])
    return {
        "version": version(),
        "later_version": source_version,
        "models": {name: defaults(name) if name in ALGORITHMS else None for name in compared_with("tokenizer_model")},
        "pre_tokenizers": names,
        "probes": PROBES,
        "splits": {str(number): table for number, table in enumerate(tables)},
        "stops_by_spelling": stops_by_spelling(compared_with(r"t\.first")),
        "special_by_spelling": special_by_spelling(compared_with(r"t\.first")),
        "stopping_keys": stopping_keys(keys),
        "keys": keys,
        "key_types": key_types(keys),
        "jinja_lacks": lacking_constructs(),
    }
