"""The code that transformers runs for a folder under `trust_remote_code`. None of it is run here."""

from __future__ import annotations

from collections.abc import Iterator

from validator.loaders.transformers import config_class
from validator.report import Finding, first_few
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR
from validator.steps.side_files.differences import shorten
from validator.steps.side_files.folder import CONFIG, PROCESSOR_CONFIGS, TOKENIZER_CONFIG, SideFiles
from validator.system.documents import as_list, as_object

# It takes the place of `generate` by being there.
OWN_GENERATE = "custom_generate/generate.py"
_HINT = "Give the model the source's `auto_map` and Python files, and no others."


def code_changes(source: SideFiles, copy: SideFiles, *, is_checkpoint: bool) -> Iterator[Finding]:
    """Report code that only one side runs. Python files that both have are compared as side files.

    `is_checkpoint`: transformers builds the model too, and not only its tokenizer and processors.
    """
    if not source.has(CONFIG):  # as in an adapter's folder, which does not say what its base runs
        return
    # A file that does not parse is reported elsewhere, and need not stop the other comparisons.
    source, copy = (SideFiles(side.root, side.workspace) for side in (source, copy))
    files = (TOKENIZER_CONFIG, *PROCESSOR_CONFIGS, CONFIG)
    # Saving a tokenizer or a processor copies its entry from one of these files to another.
    known = {name for file in files for name in _classes(source, file)}
    # Older versions, as they save, put the repository that the model was loaded from before each class.
    prefix = f"{copy.json(CONFIG).get('_name_or_path')}--"
    for file in files if is_checkpoint else files[:-1]:
        named = _classes(copy, file)
        if gained := [shorten(name) for name in named if name not in known and name.removeprefix(prefix) not in known]:
            message = f"with trust_remote_code, transformers runs {first_few(gained)}, which the source does not name"
            yield SETTING_NOT_ACCOUNTED_FOR.at(file, message, _HINT)
    if not is_checkpoint:
        return
    if copy.has(OWN_GENERATE) and copy.data(OWN_GENERATE) != source.data(OWN_GENERATE):
        message = "with trust_remote_code, transformers generates with this file, which is not the source's"
        yield SETTING_NOT_ACCOUNTED_FOR.at(OWN_GENERATE, message, _HINT)
    if _classes(source, CONFIG) and _needs_code(copy) and not _has_code(copy, source):
        message = "the source's own code is lost, and transformers is not known to have this model type built in"
        yield SETTING_NOT_ACCOUNTED_FOR.at(CONFIG, message, _HINT)


def _classes(files: SideFiles, name: str) -> list[str]:
    """List the classes that a file names, each as `module.Class` or `repository--module.Class`."""
    values = files.json(name)
    auto_map = values.get("auto_map")
    # A tokenizer's entry is a list of a slow and a fast class, which in early files is the whole map.
    entries = [*as_object(auto_map).values(), *as_list(auto_map)]
    entries += [as_object(task).get("impl") for task in as_object(values.get("custom_pipelines")).values()]
    return list(dict.fromkeys(each for entry in entries for each in as_list(entry) or [entry] if isinstance(each, str)))


def _needs_code(files: SideFiles) -> bool:
    return files.has(CONFIG) and config_class(files.json(CONFIG).get("model_type")) is None


def _has_code(copy: SideFiles, source: SideFiles) -> bool:
    """Tell whether a folder's config names classes, and it has each of their modules that the source has."""
    classes = _classes(copy, CONFIG)
    modules = {f"{name.rpartition('.')[0]}.py" for name in classes}.intersection(source.names_in("."))
    return bool(classes) and all(map(copy.has, modules))
