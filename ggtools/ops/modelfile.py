"""`ggtools modelfile`: an Ollama Modelfile whose prompt equals the model's own.

Ollama's templates are Go's, not Jinja. Rather than translate one language into the other,
we render sample conversations, read off the text between the messages, and check that
this text alone reproduces other conversations.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggtools.chat import ChatTemplate, turns
from ggtools.errors import GGToolsError, listing
from ggtools.files import StrPath
from ggtools.formats.header import Header
from ggtools.formats.locate import local_paths, open_gguf
from ggtools.formats.tokens import SUPPRESSED
from ggtools.model.from_gguf.tokenizer import RuntimeTokenizer, has_tokenizer
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output
from ggtools.pipeline.written import write_all

_MARK = "\ue000"
_PLAIN = re.compile(r'[^"\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]*')
# Ollama's name for each of the general.sampling keys that it has a parameter for.
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


@dataclass(frozen=True)
class Modelfile:
    text: str
    system: str | None
    stops: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Frame:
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


def _read_frame(template: ChatTemplate, bos: str) -> _Frame:
    def render(*contents: str, system: str | None = None) -> str:
        return template.render(turns(*contents, system=system)).removeprefix(bos)  # Ollama adds it.

    pieces = render(_MARK, _MARK, _MARK).split(_MARK)
    try:
        with_system = render(_MARK, system=_MARK).split(_MARK)
    except GGToolsError:
        with_system = []
    if len(pieces) == 4:
        around = (with_system[0], with_system[1]) if len(with_system) == 3 else None
        frame = _Frame(pieces[0], pieces[1], pieces[2], pieces[3], around)
        talk = ("Hi", "Hello.\nHow can I help?", "Two + 2?", "4", "Thanks")
        samples = [
            (talk[:n], s) for n in (1, 3, 5) for s in (None, "Be brief.")[: 2 if around else 1]
        ]
        if all(frame.render(contents, s) == render(*contents, system=s) for contents, s in samples):
            return frame
    raise GGToolsError(
        "the chat template cannot be reproduced for Ollama: what it writes around a message "
        "depends on more than the message's role. Write its TEMPLATE by hand"
    )


def _literal(text: str) -> str:
    """Go template source that prints `text`, and holds no quote that could end the TEMPLATE."""
    if _PLAIN.fullmatch(text) and "{" not in text:
        return text
    escaped = "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'{{{{ "{escaped}" }}}}'


def _go_template(frame: _Frame) -> str:
    opening = _literal(frame.opening)
    if frame.around_system:
        with_system = "{{ .System }}".join(map(_literal, frame.around_system))
        opening = f"{{{{ if .System }}}}{with_system}{{{{ else }}}}{opening}{{{{ end }}}}"
    return (
        opening
        + "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        + '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}'
        + _literal(frame.closing)
        + "{{ else }}"
        + _literal(frame.after_user)
        + '{{ end }}{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
        + _literal(frame.after_assistant)
        + "{{ end }}{{ end }}{{ end }}"
    )


def _caveats(template: ChatTemplate, frame: _Frame) -> list[str]:
    trims = f" {_MARK} " not in template.render(turns(f" {_MARK} "))
    caveats = (
        (not frame.around_system, "the template takes no system prompt, so Ollama will drop one"),
        (trims, "the template trims spaces around messages; Ollama will keep them"),
        (
            "strftime_now" in template.text,
            "the template reads the date, which is fixed at today's here",
        ),
        ("tool" in template.text, "tool calls are not reproduced"),
        (
            "</think>" in template.text,
            "earlier replies keep their reasoning, which the template may drop",
        ),
    )
    return [note for applies, note in caveats if applies]


def _sampling_lines(tokenizer: RuntimeTokenizer, notes: list[str]) -> list[str]:
    stated = tokenizer.sampling
    lost = [f"general.sampling.{name}" for name in stated if name not in _PARAMETERS]
    if tokenizer.suppressed:
        lost.append(SUPPRESSED)
    if lost:
        notes.append(f"a Modelfile has no parameter for {listing(lost)}")
    return [
        f"PARAMETER {_PARAMETERS[n]} {value}" for n, value in stated.items() if n in _PARAMETERS
    ]


def modelfile(model: StrPath, output: StrPath | None = None, *, force: bool = False) -> Modelfile:
    """Describe a GGUF file to Ollama. With `output`, also save the text."""
    header = Header(open_gguf(model))
    if not has_tokenizer(header):
        raise GGToolsError(f"{model} has no tokenizer, so Ollama cannot run it")
    if len(paths := local_paths(header.checkpoint)) > 1:
        raise GGToolsError(
            f"{model} is split, and Ollama loads only whole files; run `ggtools merge` first"
        )
    if not _PLAIN.fullmatch(path := str(paths[0])) or "\n" in path:
        raise GGToolsError(f"a Modelfile cannot name the path {path!r}")
    tokenizer = RuntimeTokenizer(header)
    lines, system = [f'FROM "{path}"'], None
    if template := tokenizer.chat:
        frame = _read_frame(template, template.bos if tokenizer.before else "")
        notes, system = _caveats(template, frame), frame.default_system
        lines.append(f'TEMPLATE """{_go_template(frame)}"""')
        # The template supplies the same default, so one that cannot be quoted is not lost.
        if system and _PLAIN.fullmatch(system):
            lines.append(f'SYSTEM """{system}"""')
    else:
        notes = ["the model has no chat template, so prompts are passed as they are"]
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    lines += _sampling_lines(tokenizer, notes)
    listed = header.items("tokenizer.ggml.eos_token_ids", "INT32", "UINT32", default=[])
    stops = [
        tokenizer.decode([i])
        for i in sorted(tokenizer.stops | set(listed))
        if 0 <= i < len(tokenizer.texts)
    ]
    stops = [stop for stop in stops if stop.strip() and _PLAIN.fullmatch(stop) and "\n" not in stop]
    text = "\n".join([*lines, *(f'PARAMETER stop "{stop}"' for stop in stops)]) + "\n"
    if output is not None:
        write_all([Output.of_text(Path(output), text)], paths, force, Workers(1))
    return Modelfile(text, system, tuple(stops), tuple(notes))
