"""The chat templates of a folder, from whichever files hold them."""

from __future__ import annotations

from typing import Any

from validator.steps.side_files import folder
from validator.steps.side_files.folder import SideFiles
from validator.system.documents import as_list, as_object
from validator.text.stored_templates import DEFAULT_TEMPLATE, as_rendered


def read_templates(files: SideFiles) -> tuple[dict[str, str], dict[str, str]]:
    """Give each chat template by its name, and the file that holds it. A file of its own overrides a config."""
    found: dict[str, tuple[Any, str]] = {}
    for file in (folder.PROCESSOR_CHAT_TEMPLATE, folder.TOKENIZER_CONFIG):
        inside = files.json(file).get("chat_template")
        named = map(as_object, as_list(inside)) if not isinstance(inside, str) else [{"template": inside}]
        found |= {str(entry.get("name", DEFAULT_TEMPLATE)): (entry.get("template"), file) for entry in named}
    own_files = {DEFAULT_TEMPLATE: folder.CHAT_TEMPLATE}
    for file in files.names_in(folder.NAMED_CHAT_TEMPLATES):
        if file.endswith(".jinja"):
            own_files[file.removesuffix(".jinja")] = f"{folder.NAMED_CHAT_TEMPLATES}/{file}"
    found |= {name: (files.text(file), file) for name, file in own_files.items() if files.has(file)}
    templates = {name: as_rendered(text) for name, (text, _) in found.items() if isinstance(text, str) and text}
    return templates, {name: found[name][1] for name in templates}
