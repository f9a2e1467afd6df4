"""Chat templates by name, from whichever files hold them."""

from ggtools.formats.folder import TEMPLATES_FOLDER, Folder
from ggtools.source.settings import Settings

_JINJA = "chat_template.jinja"


def stated_templates(holder: Settings) -> dict[str, str]:
    """A JSON file's chat_template: one text, a list of named ones, or a mapping."""
    stated = holder.values.get("chat_template") or {}
    if isinstance(stated, list):
        entries = holder.items("chat_template", dict)
        stated = {str(entry.get("name")): entry.get("template") for entry in entries}
    stated = stated if isinstance(stated, dict) else {"default": stated}
    if not all(isinstance(text, str) for text in stated.values()):
        raise holder.error("chat_template", "but must be a template or a list of named ones")
    return stated


def _in_json(folder: Folder, name: str) -> dict[str, str]:
    stated = stated_templates(Settings(folder.json(name), name))
    return {key: text for key, text in stated.items() if text.strip()}


def _in_folder(folder: Folder, notes: list[str]) -> dict[str, str]:
    files = {"default": _JINJA} if _JINJA in folder else {}
    for name in folder.names:
        if name.startswith(f"{TEMPLATES_FOLDER}/") and name.endswith(".jinja"):
            files[name.removeprefix(f"{TEMPLATES_FOLDER}/").removesuffix(".jinja")] = name
    templates = {}
    for key, name in files.items():
        if (text := folder.open(name).text()).strip():
            templates[key] = text
        else:
            notes.append(f"{name} in {folder} is empty, and is ignored")
    if "default" in templates:
        return templates
    older = _in_json(folder, "chat_template.json") or _in_json(folder, "tokenizer_config.json")
    return older | templates


def read_templates(model: Folder, adapter: Folder | None, notes: list[str]) -> dict[str, str]:
    """An adapter was trained with its own template, if it has one."""
    own = _in_folder(adapter, notes) if adapter else {}
    return own if "default" in own else _in_folder(model, notes) | own
