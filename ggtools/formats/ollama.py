"""The lines of an Ollama Modelfile, as its parser/parser.go reads them.

That parser has no escapes, so a model's text is written only where it cannot end its quotes.
"""

import re
from collections.abc import Iterable, Mapping

from ggtools.errors import GGToolsError
from ggtools.formats.chat_frame import Frame

_PLAIN = re.compile(r'[^"\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]*')
# Ollama's name for each of the general.sampling keys that it has a parameter for.
PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def _literal(text: str) -> str:
    """Go template source that prints `text`, and holds no quote that could end the TEMPLATE."""
    if _PLAIN.fullmatch(text) and "{" not in text:
        return text
    escaped = "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'{{{{ "{escaped}" }}}}'


def _go_template(frame: Frame) -> str:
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


def fits_on_a_line(text: str) -> bool:
    return _PLAIN.fullmatch(text) is not None and "\n" not in text


def from_line(path: str) -> str:
    if not fits_on_a_line(path):
        raise GGToolsError(f"a Modelfile cannot name the path {path!r}")
    return f'FROM "{path}"'


def template_lines(frame: Frame | None) -> list[str]:
    """Without a frame, prompts are passed as they are."""
    if frame is None:
        return ['TEMPLATE """{{ .Prompt }}"""']
    lines = [f'TEMPLATE """{_go_template(frame)}"""']
    # The template supplies the same default, so one that cannot be quoted is not lost.
    if (system := frame.default_system) and _PLAIN.fullmatch(system):
        lines.append(f'SYSTEM """{system}"""')
    return lines


def parameter_lines(sampling: Mapping[str, object], stops: Iterable[str]) -> list[str]:
    """Each stop must fit on a line. Settings for which Ollama has no parameter are left out."""
    lines = [
        f"PARAMETER {PARAMETERS[name]} {value}"
        for name, value in sampling.items()
        if name in PARAMETERS
    ]
    return lines + [f'PARAMETER stop "{stop}"' for stop in stops]
