"""The functions, tables and constants in llama.cpp's source."""

import re
from functools import cache

import tree_sitter_cpp
from tree_sitter import Language, Parser

_PARSER = Parser(Language(tree_sitter_cpp.language()))
_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', re.S)
_METHOD = re.compile(r"^\w[\w :*&<>]*?\b(llama_\w+)::(\w+)\([^;{]*\{\n.*?^\}", re.S | re.M)
_FIELD = re.compile(r"^ +(?:(?:static|const|constexpr|enum) +)*([\w:]+(?:<.*>)?) +(\w+) *(?:= *([^;]+))?;", re.M)


def text_of(node):
    return node.text.decode()


class Source:
    def __init__(self, root):
        self.root = root
        names = self.read("src/llama-arch.cpp")
        self.names = dict(re.findall(r'\{ *(LLM_(?:ARCH|KV|TENSOR)_\w+), *"([^"]*)" *\}', names))
        self.recurrent = re.findall(
            r"LLM_ARCH_\w+", re.search(r"^bool llm_arch_is_recurrent.*?^\}", names, re.S | re.M)[0]
        )
        model = self.read("src/llama-model.cpp")
        # These keep no cache, and llama.cpp never makes their attention causal.
        self.encoders = re.findall(r"LLM_ARCH_\w+", re.search(r"::create_memory\(.*?res = nullptr;", model, re.S)[0])
        self.classes = dict(re.findall(r"case (LLM_ARCH_\w+):\s*return new (\w+)\(", model))
        self.bases = dict(re.findall(r"^struct (\w+) : public (\w+)", self.read("src/models/models.h"), re.M))
        header = self.read("src/llama-model.h")
        macro = re.search(r"#define LLAMA_LOAD_LOCALS(.*?)\n\n", header, re.S)[1].replace("\\\n", " ")
        models = [self.read(path) for path in sorted(root.glob("src/models/*.cpp"))]
        self.methods = {}
        for code in (model, self.read("src/llama-hparams.cpp"), *models):
            for found in _METHOD.finditer(code):
                self.methods.setdefault((found[1], found[2]), found[0].replace("LLAMA_LOAD_LOCALS;", macro))
        settings = self.read("src/llama-hparams.h")
        fields = _FIELD.findall(re.search(r"^struct llama_hparams \{.*?^\};", settings, re.S | re.M)[0])
        self.fields = {name: (kind, initial) for kind, name, initial in fields}
        self.constants = self._constants(settings + self.read("include/llama.h"), self.read("src/llama-model-loader.h"))

    def read(self, path):
        code = (self.root / path).read_text(encoding="utf-8")
        return _COMMENT.sub(lambda found: " " if found[1] else found[0], code)

    @staticmethod
    def _constants(headers, loader):
        numbers = re.findall(r"\b(LLAMA_\w+)(?: *= *| +)(-?[0-9]+)\b", headers)
        flags = re.findall(r"\b(TENSOR_\w+) *= 1 << ([0-9])", loader)
        return {name: int(value) for name, value in numbers} | {name: 1 << int(bit) for name, bit in flags}

    def method(self, owner, name):
        """Find a method in a class or its bases, and give its syntax tree; None if there is none."""
        while owner and (owner, name) not in self.methods:
            owner = self.bases.get(owner)
        return parsed(self.methods[owner, name]) if owner else None


@cache
def parsed(code):
    return _PARSER.parse(code.encode()).root_node.named_children[0]
