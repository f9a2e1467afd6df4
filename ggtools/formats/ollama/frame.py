"""Reduces a Jinja chat template to the text that it writes around a request's values.

Ollama's templates are Go's, not Jinja. Rather than translate one language into the other, we
render sample requests and read off the text between their values. That text must follow from
its context alone, in every sample.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ggtools.formats.ollama import samples
from ggtools.formats.ollama.layout import PADDING, Layout, Slot, Text, read_layout, written
from ggtools.formats.ollama.samples import MARK, OwnTemplate, Request

# Requests that a template need not have a rule for: a reply to be continued, and a history whose
# start Ollama cut to fit the context.
_UNUSUAL = ("u a", "a u", "a u a u")
_UNUSUAL_THOUGHTS = ("u ta", "ta u")
_UNUSUAL_TOOL_USES = ("u c r a", "c r a u", "ac r a u", "r a u")
_UNUSUAL_THOUGHTFUL_TOOL_USES = ("u tc r ta", "tc r a u")


class Context(NamedTuple):
    """All that the text between two values may depend on."""

    before: str
    """The kind of the value that follows the text, or `end`."""
    after: str
    """The kind of the value that it follows, or `start`."""
    recent: bool
    tools: bool
    think: bool
    system: bool


@dataclass
class Frame:
    layout: Layout
    thinking_tags: tuple[str, str] | None
    texts: dict[Context, str] = field(default_factory=dict)
    call_tag: str | None = None
    """What a model writes to begin its calls."""
    starts_at_user: bool = False
    """Whether the template refuses a conversation that the assistant begins."""
    spaces_agree: bool = True

    def _pieces(self, asked: Request) -> Iterator[tuple[Context, str]]:
        """Each value's context and text."""
        slots = self.layout.slots(asked)
        if not asked.continues:
            slots.append(Slot("end", "", True))
        modes = (bool(asked.tools), bool(asked.think), bool(asked.system))
        after = "start"
        for slot in slots:
            text = written(slot.value, self.layout.forms.get(slot.kind, Text()))
            yield Context(slot.kind, after, slot.recent, *modes), text
            after = slot.kind

    def learn(self, asked: Request, prompt: str) -> bool:
        """Take in a prompt's texts, unless it disagrees with the layout or with those before it."""
        texts = dict(self.texts)
        for context, value in self._pieces(asked):
            if context.before == "end":
                text = prompt
            else:
                text, found, prompt = prompt.partition(value)
                if not found:
                    return False
            if MARK in text or texts.setdefault(context, text) != text:
                return False
        self.texts = texts
        return True


class _Scripts(NamedTuple):
    usual: list[str]
    unusual: list[str]
    padded: list[str]


def _scripts(tools: bool, thinks: bool) -> _Scripts:
    scripts = _Scripts(list(samples.CHATS), list(_UNUSUAL), ["u a u"])
    if thinks:
        scripts.usual.extend(samples.THOUGHTS)
        scripts.unusual.extend(_UNUSUAL_THOUGHTS)
    if tools:
        scripts.usual.extend(samples.TOOL_USES)
        scripts.unusual.extend(_UNUSUAL_TOOL_USES)
        scripts.padded.append("u ac r a u")
    if tools and thinks:
        scripts.usual.extend(samples.THOUGHTFUL_TOOL_USES)
        scripts.unusual.extend(_UNUSUAL_THOUGHTFUL_TOOL_USES)
        scripts.padded.append("u tc r")
    return scripts


def _rendered(
    template: OwnTemplate, frame: Frame, scripts: Iterable[str], padding: str = ""
) -> Iterator[tuple[Request, str]]:
    """Each script in each of the frame's modes, unless the template refuses it."""
    openings = ("", "s ") if "system" in frame.layout.places else ("",)
    offers = (0, 3) if frame.layout.call else (0,)
    thinks = (True, False) if frame.thinking_tags else (None,)
    for script, opening, tools, think in itertools.product(scripts, openings, offers, thinks):
        asked = samples.request(opening + script, tools, think, padding)
        if (prompt := template.prompt(asked)) is not None:
            yield asked, prompt


def _call_tag(template: OwnTemplate, frame: Frame) -> str | None:
    """Ollama's tools/tools.go waits for this text, then finds a tool's name and a JSON object."""
    think = False if frame.thinking_tags else None
    asked = samples.request("u c r", 1, think)
    question = asked.messages[0]["content"]
    name = asked.messages[1]["tool_calls"][0]["function"]["name"]
    closing = template.render(samples.request("u", 1, think)).partition(question)[2]
    text = (template.prompt(asked) or "").partition(question)[2].partition(name)[0]
    opening_tag, closing_tag = frame.thinking_tags or (MARK, MARK)
    header = closing.partition(opening_tag)[0].partition(closing_tag)[0].rstrip()
    if not text.startswith(header):
        return None
    call = text.removeprefix(header).rpartition(closing_tag)[2].strip()
    tag = "{" if call.startswith("{") else re.split('[{"\n]', call)[0].strip()
    return tag if tag and tag.isprintable() and MARK not in tag else None


def read_frame(
    template: OwnTemplate, tools: bool, thinking_tags: tuple[str, str] | None
) -> Frame | None:
    """None if the template does more than a frame can say."""
    thinks = thinking_tags is not None
    layout = read_layout(template, tools, thinks)
    if layout is None:
        return None
    frame = Frame(layout, thinking_tags)
    scripts = _scripts(tools, thinks)
    if not all(frame.learn(*each) for each in _rendered(template, frame, scripts.usual)):
        return None
    if tools:
        frame.call_tag = _call_tag(template, frame)
        if frame.call_tag is None:
            return None
    for each in _rendered(template, frame, scripts.unusual):
        frame.learn(*each)
    frame.starts_at_user = template.prompt(samples.request("a u")) is None
    padded = _rendered(template, frame, scripts.padded, PADDING)
    frame.spaces_agree = all(frame.learn(*each) for each in padded)
    return frame


def default_system(template: OwnTemplate) -> str | None:
    """The system prompt that the template supplies where there is none."""
    asked = samples.request("s u")
    before, found, after = (template.prompt(asked) or "").partition(str(asked.system))
    without = template.prompt(Request(asked.messages[1:], [], None)) or ""
    match = re.fullmatch(f"{re.escape(before)}(.+){re.escape(after)}", without, re.DOTALL)
    return match[1] if found and match else None


def changes_no_prompt(template: OwnTemplate, system: str, thinks: Sequence[bool | None]) -> bool:
    """Whether stating this system prompt is the same as stating none."""
    for tools, think in itertools.product((0, 1), thinks):
        asked = samples.request("u a u", tools, think)
        messages = [{"role": "system", "content": system}, *asked.messages]
        if template.prompt(asked) != template.prompt(Request(messages, asked.tools, think)):
            return False
    return True
