"""Reads the file that --chat-template names."""

from pathlib import Path

from ggtools.chat import ChatTemplate
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile
from ggtools.jsontext import parse_json
from ggtools.source.settings import Settings
from ggtools.tokenizer.source.templates import stated_templates


def _by_name(file: LocalFile) -> dict[str, str]:
    text = file.text()
    is_json = file.name.lower().endswith(".json") or "".join(text[:1000].split()).startswith('{"')
    if not is_json:
        return {"default": text}
    templates = stated_templates(Settings(parse_json(text.encode(), file.name), file.name))
    if not templates:
        raise GGToolsError(
            f"{file} has no chat_template; newer models keep theirs in chat_template.jinja"
        )
    return templates


def read_template_file(file: LocalFile) -> dict[str, str]:
    """Chat templates by name, from Jinja text or from JSON such as tokenizer_config.json."""
    templates = _by_name(file)
    for name, template in templates.items():
        if not template.strip():
            raise GGToolsError(f"{file} holds no text for the {name} chat template")
        if Path(name).name != name or not name.isprintable() or "\\" in name:
            raise GGToolsError(f"{file} gives a chat template the unusable name {name!r}")
        ChatTemplate(template).check()
    return templates
