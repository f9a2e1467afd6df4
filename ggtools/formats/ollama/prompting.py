"""Chooses how Ollama builds a model's prompts: by a renderer, a Go template, or the file's Jinja.

From 0.30, Ollama runs the file's Jinja in place of a TEMPLATE that has fewer capabilities
(shouldPreferChatTemplate in server/images.go). So a TEMPLATE claims only what it gets right.
"""

import re
from dataclasses import dataclass, field

from ggtools.errors import GGToolsError
from ggtools.formats.ollama import lines, renderers, samples
from ggtools.formats.ollama.frame import Frame, changes_no_prompt, default_system, read_frame
from ggtools.formats.ollama.go_template import can_follow_date, failing_template, go_template
from ggtools.formats.ollama.renderers import IMPOSED, RENDERERS, Renderer
from ggtools.formats.ollama.samples import OwnTemplate

NEEDED_VERSION = "0.30.0"
"""The first that runs a file's own Jinja, and takes a split file."""

_THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Prompting:
    lines: list[str]
    notes: list[str] = field(default_factory=list)
    system: str | None = None
    needs_jinja: bool = False


def _thinking_tags(text: str) -> tuple[str, str] | None:
    return next((pair for pair in _THINKING_TAGS if all(tag in text for tag in pair)), None)


def _jinja_capabilities(text: str) -> list[str]:
    """What every Ollama from 0.30 reads into a Jinja template: chatTemplateCapabilities."""
    found = {
        "tools": "tools" in text or "tool_call" in text,
        "thinking": "<think>" in text and "</think>" in text,
    }
    return [name for name, holds in found.items() if holds]


def _by_renderer(template: OwnTemplate, renderer: Renderer, note: str | None) -> Prompting:
    written = [f"RENDERER {renderer.name}", f"PARSER {renderer.parser}"]
    return Prompting(written, [note] if note else [], default_system(template))


def _built_in(template: OwnTemplate, architecture: str) -> Prompting | None:
    imposed = IMPOSED.get(architecture)
    imposition = f"Ollama gives every {architecture} model its built-in {imposed} prompt"
    optional = {renderer.parser for renderer in RENDERERS} - set(IMPOSED.values())
    choices = [each for each in RENDERERS if each.parser in ({imposed} if imposed else optional)]
    if not choices:
        return Prompting([], [f"{imposition}, which was not compared with this chat template"])

    def prompter(asked: samples.Request) -> str | None:
        """Without BOS, which one side may write and the other leave to the tokenizer."""
        prompt = template.prompt(asked)
        return prompt and prompt.removeprefix(template.default.bos)

    chat = renderers.chat_digest(prompter)
    alike = next((renderer for renderer in choices if renderer.chat_digest == chat), None)
    if alike and alike.whole_digest == renderers.whole_digest(prompter):
        return _by_renderer(template, alike, alike.difference)
    if imposed is None:
        return None
    if alike is None:
        raise GGToolsError(
            f"{imposition}, whatever a Modelfile says, and this model's chat template gives "
            "another. llama.cpp's llama-server runs it with its own"
        )
    note = f"{imposition}, which differs from this chat template in spaces, tools or thinking"
    return _by_renderer(template, alike, note)


def _richest_frame(template: OwnTemplate, takes_tools: bool) -> Frame | None:
    tags = _thinking_tags(template.default.text)
    attempts = dict.fromkeys([(takes_tools, tags), (False, tags), (False, None)])
    return next(filter(None, (read_frame(template, *attempt) for attempt in attempts)), None)


def _left_out(template: OwnTemplate, frame: Frame, takes_tools: bool) -> list[str]:
    text = template.default.text
    kept = {"tools": frame.call_tag, "thinking": frame.thinking_tags}
    wanted = {"tools": takes_tools, "thinking": _thinking_tags(text)}
    lost = [name for name in kept if wanted[name] and not kept[name]]
    if not lost:
        return []
    if len(_jinja_capabilities(text)) > sum(map(bool, kept.values())):
        return [f"for {' and '.join(lost)}, use Ollama 0.30 or later, which runs the model's Jinja"]
    return [f"Ollama will not offer this model's {' or '.join(lost)}, but llama-server does"]


def _by_frame(template: OwnTemplate, frame: Frame, takes_tools: bool) -> Prompting:
    text = template.default.text
    notes = _left_out(template, frame, takes_tools)
    if "system" not in frame.layout.places:
        notes.append("the template takes no system prompt, so Ollama will drop one")
    if not frame.spaces_agree:
        notes.append("Ollama will differ from the template in the spaces around a message")
    date_formats = re.findall(r"""strftime_now\(\s*["'](.*?)["']""", text)
    followed = [each for each in date_formats if can_follow_date(each)]
    if text.count("strftime_now(") > len(followed):
        notes.append("the template reads the time, which is fixed at the present here")

    written = [lines.template_line(go_template(frame, followed))]
    system = default_system(template)
    thinks = [True, False] if _thinking_tags(text) else [None]
    # The template supplies the same default, so one that is not written is not lost.
    if system and not date_formats and changes_no_prompt(template, system, thinks):
        written += lines.system_lines(system)
    return Prompting(written, notes, system)


def _by_jinja(template: OwnTemplate) -> Prompting:
    """Without any TEMPLATE, an older Ollama would pass the messages bare, and say nothing."""
    if not _jinja_capabilities(template.default.text):
        raise GGToolsError(
            "the chat template cannot be reproduced for Ollama: what it writes around a message "
            "depends on more than the message's role. Write its TEMPLATE by hand"
        )
    note = "this chat template needs Ollama 0.30 or later, which runs the model's Jinja"
    written = [lines.template_line(failing_template(note))]
    return Prompting(written, [note], default_system(template), needs_jinja=True)


def _untemplated(architecture: str) -> Prompting:
    note = "the model has no chat template, so prompts are passed as they are"
    if architecture in IMPOSED:
        note += f' only with "raw": Ollama gives every {architecture} model a chat prompt'
    return Prompting([lines.BARE_TEMPLATE], [note])


def choose_prompting(template: OwnTemplate | None, architecture: str) -> Prompting:
    if template is None:
        return _untemplated(architecture)
    without_tools = template.render(samples.request("u"))  # Raises if the template is broken.
    if built_in := _built_in(template, architecture):
        return built_in
    takes_tools = template.prompt(samples.request("u", tools=1)) not in (None, without_tools)
    # A TEMPLATE with gpt-oss's markers turns the file's Jinja off: shouldUseHarmony.
    if architecture == "gpt-oss" and takes_tools:
        return _by_jinja(template)
    frame = _richest_frame(template, takes_tools)
    return _by_frame(template, frame, takes_tools) if frame else _by_jinja(template)
