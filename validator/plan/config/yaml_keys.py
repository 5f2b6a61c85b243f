"""Reading a few keys of a YAML file from its nodes, without constructing the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import yaml

from validator.system.errors import UsageError

# The top level, a section, and a list in it.
_DEPTH = 3


@dataclass
class InvalidYaml(Exception):
    line: int
    cause: str
    in_double_quotes: bool = False


def read_keys(text: str, name: str, wanted: frozenset[str]) -> dict[str, Any]:
    try:
        return _Keys(name, wanted).mapping(_only_document(text, name), _DEPTH)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidYaml(line, str(error.problem), "double-quoted" in str(error.context)) from None
    except yaml.reader.ReaderError as error:
        raise InvalidYaml(text.count("\n", 0, error.position) + 1, "it holds a control character") from None
    except UsageError:
        raise
    except (RecursionError, ValueError, OverflowError):
        raise UsageError(f"{name} is not valid YAML, or is nested too deeply.") from None


def _only_document(text: str, name: str) -> yaml.Node:
    roots: list[yaml.Node] = [root for root in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(root)]
    if len(roots) > 1:
        raise UsageError(f"{name}, line {roots[1].start_mark.line + 1}: a second YAML document starts; keep one.")
    if not roots or not isinstance(roots[0], yaml.MappingNode):
        raise UsageError(f"{name}, line 1: a YAML mapping is expected, as in `source_model_path: model.onnx`.")
    return roots[0]


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


@dataclass(frozen=True)
class _Keys:
    file_name: str
    wanted: frozenset[str]

    def mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        return {key: self.value(child, depth - 1) for key, child in self.entries(node, set()).items()}

    def value(self, node: yaml.Node, depth: int) -> Any:
        """Turn a node into text, a list or a mapping. Whatever lies deeper than `depth` is an empty mapping."""
        if _is_null(node):
            return None
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if depth == 0:
            return {}
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, 0) for item in node.value]
        return self.mapping(node, depth)

    def entries(self, node: yaml.Node, seen: set[int]) -> dict[str, yaml.Node]:
        """Find the wanted keys of a mapping, with those that `<<` merges in. Each mapping is visited once."""
        if not isinstance(node, yaml.MappingNode) or id(node) in seen:
            return {}
        seen.add(id(node))
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for part in _merged_mappings(value):
                    merged = self.entries(part, seen) | merged
            elif isinstance(key, yaml.ScalarNode) and key.value in self.wanted:
                if key.value in own:
                    line = key.start_mark.line + 1
                    raise UsageError(f"{self.file_name}, line {line}: `{key.value}` is given twice; keep one.")
                own[key.value] = value
        return merged | own


def _merged_mappings(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [node]
