"""Reduces a Jinja chat template to the text that it writes around the messages.

Ollama's templates are Go's, not Jinja. Rather than translate one language into the other,
we render sample conversations, read off the text between the messages, and check that
this text alone reproduces other conversations.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ggtools.chat import ChatTemplate, turns
from ggtools.errors import GGToolsError

_MARK = "\ue000"  # Stands for a message. It is of private use, so no template holds it.
_SAMPLE_TALK = ("Hi", "Hello.\nHow can I help?", "Two + 2?", "4", "Thanks")


@dataclass(frozen=True)
class Frame:
    """The text around a conversation's messages."""

    opening: str
    after_user: str
    after_assistant: str
    closing: str
    around_system: tuple[str, str] | None
    """What replaces `opening` when there is a system prompt, if the template takes one."""

    def render(self, contents: Sequence[str], system: str | None) -> str:
        text = system.join(self.around_system) if system and self.around_system else self.opening
        for index, content in enumerate(contents[:-1]):
            text += content + (self.after_assistant if index % 2 else self.after_user)
        return text + contents[-1] + self.closing

    @property
    def default_system(self) -> str | None:
        if self.around_system is None:
            return None
        match = re.fullmatch(
            "(.+)".join(map(re.escape, self.around_system)), self.opening, re.DOTALL
        )
        return match[1] if match else None


def _render(template: ChatTemplate, bos: str, contents: Sequence[str], system: str | None) -> str:
    return template.render(turns(*contents, system=system)).removeprefix(bos)


def _around_system(template: ChatTemplate, bos: str) -> tuple[str, str] | None:
    try:
        pieces = _render(template, bos, [_MARK], system=_MARK).split(_MARK)
    except GGToolsError:  # Some templates raise an error at a system prompt.
        return None
    return (pieces[0], pieces[1]) if len(pieces) == 3 else None


def _reproduces(frame: Frame, template: ChatTemplate, bos: str) -> bool:
    systems = [None, "Be brief."] if frame.around_system else [None]
    conversations = [_SAMPLE_TALK[:length] for length in (1, 3, 5)]
    return all(
        frame.render(contents, system) == _render(template, bos, contents, system)
        for contents in conversations
        for system in systems
    )


def read_frame(template: ChatTemplate, bos: str) -> Frame:
    """`bos` is the text that the runtime adds by itself, and so the frame leaves out."""
    pieces = _render(template, bos, [_MARK, _MARK, _MARK], system=None).split(_MARK)
    if len(pieces) == 4:
        opening, after_user, after_assistant, closing = pieces
        frame = Frame(opening, after_user, after_assistant, closing, _around_system(template, bos))
        if _reproduces(frame, template, bos):
            return frame
    raise GGToolsError(
        "the chat template cannot be reproduced for Ollama: what it writes around a message "
        "depends on more than the message's role. Write its TEMPLATE by hand"
    )


def caveats(template: ChatTemplate, frame: Frame) -> list[str]:
    """What the template does that its frame does not."""
    notes = []
    if not frame.around_system:
        notes.append("the template takes no system prompt, so Ollama will drop one")
    spaced = f" {_MARK} "
    if spaced not in template.render(turns(spaced)):
        notes.append("the template trims spaces around messages; Ollama will keep them")
    if "strftime_now" in template.text:
        notes.append("the template reads the date, which is fixed at today's here")
    if "tool" in template.text:
        notes.append("tool calls are not reproduced")
    if "</think>" in template.text:
        notes.append("earlier replies keep their reasoning, which the template may drop")
    return notes
