"""A source's tokenizer and generation settings, however its files spelled them."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from ggtools.chat import ChatTemplate
from ggtools.formats.sampling import Sampling
from ggtools.source.tokenizer.pieces import Pieces


@dataclass(frozen=True)
class Added:
    """A token that is cut out of a text whole, before any merging."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass
class SourceTokenizer:
    pieces: Pieces
    added: dict[int, Added] = field(default_factory=dict)
    roles: dict[str, int] = field(default_factory=dict)
    stops: list[int] = field(default_factory=list)
    other_ends: list[int] = field(default_factory=list)
    """Ids that some file calls an end, though transformers does not stop at them."""
    suppressed: list[int] = field(default_factory=list)
    sampling: Sampling = field(default_factory=dict)
    before: list[int] = field(default_factory=list)
    """The ids put in front of every text."""
    after: list[int] = field(default_factory=list)
    disputed_bos: bool = False
    """add_bos_token contradicts tokenizer.json. transformers 4 often obeyed it; 5 does not."""
    templates: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def texts(self) -> dict[int, str]:
        """Each token by id. Read it only once `added` is complete."""
        texts = {index: text for text, index in self.pieces.ids.items()}
        return texts | {index: token.content for index, token in self.added.items()}

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: index for index, text in self.texts.items()}

    @property
    def chat(self) -> ChatTemplate | None:
        ends = (self.texts.get(self.roles.get(role, -1), "") for role in ("bos", "eos"))
        return (
            ChatTemplate(self.templates["default"], *ends) if "default" in self.templates else None
        )


def cutter(tokens: set[str]) -> re.Pattern[str]:
    """Splits a text so that the odd parts are these tokens."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
