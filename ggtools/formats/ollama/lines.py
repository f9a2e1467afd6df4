"""The lines of an Ollama Modelfile, as its parser/parser.go reads them.

That parser has no escapes and drops what is not printable, so a model's text is written only
where it stays whole and cannot end its quotes.
"""

from collections.abc import Iterable, Mapping

from ggtools.errors import GGToolsError

# Ollama's name for each of the general.sampling keys that it has a parameter for.
PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
BARE_TEMPLATE = 'TEMPLATE """{{ .Prompt }}"""'


def fits_on_a_line(text: str) -> bool:
    return text.isprintable() and '"' not in text


def from_line(path: str) -> str:
    if not fits_on_a_line(path):
        raise GGToolsError(f"a Modelfile cannot name the path {path!r}")
    return f'FROM "{path}"'


def template_line(go_template: str) -> str:
    return f'TEMPLATE """{go_template}"""'


def system_lines(system: str) -> list[str]:
    """None for a text that cannot be quoted."""
    return [f'SYSTEM """{system}"""'] if all(map(fits_on_a_line, system.split("\n"))) else []


def parameter_lines(sampling: Mapping[str, object], stops: Iterable[str]) -> list[str]:
    """Each stop must fit on a line. Settings for which Ollama has no parameter are left out."""
    lines = [
        f"PARAMETER {PARAMETERS[name]} {value}"
        for name, value in sampling.items()
        if name in PARAMETERS
    ]
    return lines + [f'PARAMETER stop "{stop}"' for stop in stops]
