"""The conversations on which chat templates are tried. Together they reach the branches that published ones have."""

from __future__ import annotations

from typing import Any

ANSWER = "The tide turns at noon"
"""The assistant's words. What a template writes after them ends its turn."""
ARGUMENT = "Valparaíso"
"""The last words of a tool call."""
NEXT_QUESTION = "And tomorrow?"
TOOL_RESULT = "High water: 1.6 m"
IN_PARTS = "content in parts"
"""The name of the last conversation, which has images."""

_SYSTEM = {"role": "system", "content": "You advise sailors."}
_QUESTION = {"role": "user", "content": "When does the tide turn?"}
_ANSWER = {"role": "assistant", "content": ANSWER}
_NEXT = {"role": "user", "content": NEXT_QUESTION}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "description": "How far ahead"},
        "port": {"type": "string", "description": "The port's name", "enum": ["Brest", ARGUMENT]},
    },
    "required": ["port"],
}
_TOOLS = [{"type": "function", "function": {"name": "tides", "description": "Tide table", "parameters": _PARAMETERS}}]
# Mistral's templates demand an id of nine characters.
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "tides", "arguments": {"days": 2, "port": ARGUMENT}},
}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "tides", "tool_call_id": "call00001", "content": TOOL_RESULT}
_THOUGHT = "Look it up."
_REASONED = {**_ANSWER, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}
_PARTS = [{"type": "text", "text": "What is this?"}, {"type": "image"}, {"type": "video"}, {"type": "audio"}]
_UNTIDY = '  Two  "Lines" <b>&</b>\n\nof Ünïcode, 1.5 /think /no_think \n'


def _chat(*messages: Any, prompt: bool = True, **variables: Any) -> dict[str, Any]:
    return {"messages": messages, "add_generation_prompt": prompt, "tools": None, "documents": None, **variables}


CONVERSATIONS = {
    "one question": _chat(_QUESTION),
    "a system prompt": _chat(_SYSTEM, _QUESTION),
    "several turns": _chat(_SYSTEM, _QUESTION, _ANSWER, _NEXT),
    "a long conversation": _chat(*[_QUESTION, _ANSWER] * 6, _NEXT),
    "a finished conversation": _chat(_QUESTION, _ANSWER, prompt=False),
    "a question without the generation prompt": _chat(_QUESTION, prompt=False),
    "untidy text": _chat(*({**message, "content": _UNTIDY} for message in (_QUESTION, _ANSWER, _NEXT))),
    "an untidy system prompt": _chat({**_SYSTEM, "content": _UNTIDY}, _QUESTION),
    "a long question": _chat({**_QUESTION, "content": "Why is the sea salt? " * 500}),
    "tools": _chat(_SYSTEM, _QUESTION, tools=_TOOLS),
    "a tool call": _chat(_QUESTION, _CALLING, _RESULT, tools=_TOOLS),
    "two tool calls": _chat(
        _QUESTION, {**_CALLING, "tool_calls": [_CALL] * 2}, _RESULT, _RESULT, _ANSWER, _NEXT, tools=_TOOLS
    ),
    "thinking turned on": _chat(_QUESTION, _REASONED, _NEXT, enable_thinking=True, thinking=True),
    "thinking turned off": _chat(_QUESTION, enable_thinking=False, thinking=False),
    "a reasoned answer": _chat(_QUESTION, _REASONED, prompt=False),
    "thoughts within an answer": _chat(_QUESTION, {**_ANSWER, "content": f"<think>{_THOUGHT}</think>{ANSWER}"}, _NEXT),
    "documents": _chat(_QUESTION, documents=[{"title": "Almanac", "text": TOOL_RESULT}]),
    IN_PARTS: _chat({**_QUESTION, "content": _PARTS}),
}
