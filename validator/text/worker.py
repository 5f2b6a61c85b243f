"""What the child process runs: a model's chat template in Jinja's sandbox, and its patterns in `tokenizers`.

It is started by path, so it imports nothing from this package.
"""

from __future__ import annotations

import json
import signal
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

if TYPE_CHECKING:
    from jinja2 import Environment

# The sample conversations render to a few thousand characters.
MAX_RENDERED_CHARACTERS = 1_000_000
MAX_MESSAGE_CHARACTERS = 200
# Templates write the date into the system prompt, and the same files must give the same report.
_TODAY = datetime(2025, 3, 14, 9, 26, 53)


class _Refused(Exception):
    """The template called `raise_exception`, as it does for a conversation that the model was not trained on."""


class _Escape(Exception):
    """The template looked at Python's internals."""


def start() -> Callable[[bytes], bytes]:
    return _answer


def _answer(request: bytes) -> bytes:
    task = json.loads(request)
    if hasattr(
        signal, "setitimer"
    ):  # SIGPROF ends the process, in native code too. A busy machine does not bring it on.
        signal.setitimer(signal.ITIMER_PROF, task["cpu_seconds"])
    try:
        reply = {"result": _TASKS[task["name"]](**task["arguments"])}
    except MemoryError:
        raise
    except ImportError as error:
        reply = {"missing": _words(error)}
    except BaseException as error:  # a panic in Rust is no Exception
        reply = {"failure": _words(error)}
    return json.dumps(reply).encode()


def _words(error: BaseException) -> str:
    return (str(error) or type(error).__name__)[:MAX_MESSAGE_CHARACTERS]


def _encode(document: dict[str, Any], texts: list[str]) -> list[list[int]]:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(document))
    if hasattr(tokenizer, "compile"):  # since 1.0
        tokenizer = tokenizer.compile()
    return [list(tokenizer.encode(text, add_special_tokens=False).ids) for text in texts]


def _render(template: str, contexts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    compiled = environment().from_string(template)
    renderings: list[dict[str, Any]] = []
    for context in contexts:
        try:
            text = compiled.render(context)
        except (_Escape, RecursionError, OverflowError, MemoryError):
            raise
        except Exception as error:  # a template can provoke any error of Python's
            renderings.append({"text": None, "error": _words(error), "is_refused": isinstance(error, _Refused)})
            continue
        if len(text) > MAX_RENDERED_CHARACTERS:
            raise OverflowError(f"it writes more than {MAX_RENDERED_CHARACTERS:,} characters")
        renderings.append({"text": text})
    return renderings


_TASKS: dict[str, Callable[..., Any]] = {"encode": _encode, "render": _render}


@cache
def environment() -> Environment:
    """Set Jinja up as transformers does for chat templates."""
    from jinja2 import nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Sandbox(ImmutableSandboxedEnvironment):
        def unsafe_undefined(self, obj: Any, attribute: str) -> Any:
            """Jinja lets a look at Python's internals pass in silence, unless its result is used."""
            if attribute.startswith("__"):
                raise _Escape(f"it reaches for Python's {attribute}")
            return super().unsafe_undefined(obj, attribute)

    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    return sandbox


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise _Refused(message)
