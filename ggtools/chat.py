"""Renders chat templates as transformers does, but in Jinja's sandbox: they come with the model."""

import datetime
import functools
import itertools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from ggtools.errors import GGToolsError

if TYPE_CHECKING:
    import jinja2

MAX_PROMPT_CHARACTERS = 1 << 22
MAX_STEPS = 2_000_000
_LARGEST_FACTOR = 10_000


@contextmanager
def _bounded_steps() -> Iterator[None]:
    """The sandbox limits what a template can reach, not how long it runs."""
    steps = itertools.count()
    previous = sys.gettrace()

    def trace(*_: object) -> Any:
        if next(steps) > MAX_STEPS:
            raise TimeoutError(f"it takes over {MAX_STEPS:,} steps")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """transformers' {% generation %} marks the model's turns for training, and prints them."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset(("*", "**"))

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            sizes = [len(side) if isinstance(side, str | list) else side for side in (left, right)]
            if max(map(abs, sizes)) > _LARGEST_FACTOR:
                raise OverflowError(f"it applies {operator} to more than {_LARGEST_FACTOR:,}")
            return super().call_binop(context, operator, left, right)

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    bos: str = ""
    eos: str = ""

    @functools.cached_property
    def _compiled(self) -> "jinja2.Template":
        try:
            return _environment().from_string(self.text)
        except Exception as error:
            line = f" (line {number})" if (number := getattr(error, "lineno", None)) else ""
            raise GGToolsError(f"the chat template is not valid Jinja: {error}{line}") from None

    def check(self) -> None:
        """Refuse a template that does not compile."""
        _ = self._compiled

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        prompt_reply: bool = True,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """`variables` are apply_chat_template's other arguments, such as `tools`."""
        template = self._compiled
        pieces = []
        length = 0
        names = {
            "bos_token": self.bos,
            "eos_token": self.eos,
            "add_generation_prompt": prompt_reply,
            "tools": None,
            "documents": None,
            **(variables or {}),
        }
        try:
            with _bounded_steps():
                for piece in template.generate(messages=messages, **names):
                    if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
                        raise OverflowError(f"it writes over {MAX_PROMPT_CHARACTERS:,} characters")
                    pieces.append(piece)
        except Exception as error:  # A template can raise anything.
            raise GGToolsError(f"the chat template failed: {error}") from None
        return "".join(pieces)

    def sample_prompt(self) -> str:
        """The prompt for a short conversation. Empty if the template will not render one."""
        try:
            return self.render(turns("Hi", "Hello.", "Thanks"))
        except GGToolsError:
            return ""


def turns(*contents: str, system: str | None = None) -> list[dict[str, str]]:
    """A conversation in which the user and the assistant take turns."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    roles = ("user", "assistant")
    return opening + [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]
