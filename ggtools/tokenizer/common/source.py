"""A source's tokenizer, however its files spelled it, and what each kind must say of itself."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

from ggtools.chat import ChatTemplate
from ggtools.formats.sampling import Sampling
from ggtools.source.settings import Settings
from ggtools.source.tokenizer_classes import TokenizerClasses

Step = dict[str, Any]
"""A normalizer, pre-tokenizer, post-processor or decoder, as tokenizer.json holds it."""
MATCHING_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
"""The fields of an added token that change where it matches."""


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of a text whole, before any merging."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class Backend(Protocol):
    """A library that runs a tokenizer. `encode` adds no BOS."""

    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class Correction(NamedTuple):
    """The rules that a model goes by, and on whose word they replace the file's."""

    pieces: "Pieces"
    authority: str


@dataclass
class Pieces(ABC):
    """The base vocabulary and its rules, in tokenizer.json's terms. Each kind is a subclass.

    Sequences of normalizers and of pre-tokenizers are flattened.
    """

    ids: dict[str, int]
    merges: list[str] = field(default_factory=list)
    normalizers: list[Step] = field(default_factory=list)
    pre_tokenizers: list[Step] = field(default_factory=list)
    post_processors: list[Step] | None = None
    """None where there is no tokenizer.json to say what is added around a text."""
    added: list[dict[str, Any]] = field(default_factory=list)
    ignore_merges: bool = False
    unknown: str | None = None

    kind: ClassVar[str]
    """The name of its folder."""
    default_bos: ClassVar[str | None] = None
    """The token that starts a text, where no file says whether one does."""
    default_roles: ClassVar[dict[str, str]] = {}
    """The added token that has each role, where no file names one."""
    merges_are_derived: ClassVar[bool] = False
    """Whether the source only ranks its tokens, so that other lists of merges would do too."""
    merges_added_tokens: ClassVar[bool] = False
    """Whether merging can make an added token that is also in the base vocabulary."""
    special_tokens_may_show: ClassVar[bool] = False
    """Whether llama.cpp's converter leaves some special tokens of this kind visible."""
    ignores_spaces: ClassVar[bool] = False
    """Whether spaces only part words, so that none beside an added token matters."""

    def lowercased(self) -> "Pieces | None":
        """These rules on a text that is first put in lower case, if llama.cpp can do that."""
        return None

    @property
    def adds_leading_space(self) -> bool:
        """Whether a space is put before a text."""
        return False

    @property
    def leading_space_varies(self) -> bool:
        """Whether some stretches of text get that space and others do not."""
        return False

    @property
    def steps_fit_json(self) -> bool:
        """Whether a tokenizer.json could hold the normalizers and pre-tokenizers as they are."""
        return True

    def is_byte_token(self, text: str) -> bool:
        """Whether a token stands for one byte, not for its own spelling."""
        return False

    def own_backend(self, tokenizer: "SourceTokenizer") -> Backend | None:
        """The library that runs this tokenizer, unless it is `tokenizers`."""
        return None

    def corrected(self, config: Settings, classes: TokenizerClasses) -> Correction | None:
        """The rules that the tokenizer's class in transformers puts in place of the file's."""
        return None

    def overridden(self, config: Settings, classes: TokenizerClasses) -> "Pieces | None":
        """The rules that transformers 5 imposes on a model that was not trained with them."""
        return None

    @abstractmethod
    def model_json(self, ids: dict[str, int], unknown: str | None) -> dict[str, Any]:
        """tokenizer.json's "model", with this vocabulary and unknown token."""

    @abstractmethod
    def decoder_json(self) -> Step:
        """tokenizer.json's "decoder"."""

    @abstractmethod
    def usable_tokens(self, texts: Sequence[str]) -> set[str]:
        """Every spelling that a token of these texts could have."""

    @abstractmethod
    def within_reach(self, tokenizer: "SourceTokenizer", space_prefix: bool) -> "Pieces":
        """These rules, less the features that llama.cpp lacks."""


@dataclass
class SourceTokenizer:
    pieces: Pieces
    added: dict[int, AddedToken] = field(default_factory=dict)
    roles: dict[str, int] = field(default_factory=dict)
    stops: list[int] = field(default_factory=list)
    other_ends: list[int] = field(default_factory=list)
    """Ids that some file calls an end, though transformers does not stop at them."""
    suppressed: list[int] = field(default_factory=list)
    sampling: Sampling = field(default_factory=dict)
    before: list[int] = field(default_factory=list)
    """The ids put in front of every text."""
    after: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)
    """The ids that part two texts."""
    types_second_text: bool = False
    """Whether the second of two texts gets a token type of its own."""
    generates: bool = True
    """False for an embedder or a reranker, which has no use for stops, sampling or a chat."""
    disputed_bos: bool = False
    """add_bos_token contradicts tokenizer.json. transformers 4 often obeyed it; 5 does not."""
    templates: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def texts(self) -> dict[int, str]:
        """Each token by id. Read it only once `added` is complete."""
        texts = {index: text for text, index in self.pieces.ids.items()}
        texts |= {index: token.content for index, token in self.added.items()}
        return texts

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: index for index, text in self.texts.items()}

    def is_special(self, index: int) -> bool:
        return index in self.added and self.added[index].special

    @property
    def chat(self) -> ChatTemplate | None:
        if "default" not in self.templates:
            return None
        bos = self.texts.get(self.roles.get("bos", -1), "")
        eos = self.texts.get(self.roles.get("eos", -1), "")
        return ChatTemplate(self.templates["default"], bos, eos)


def class_name(config: Settings, classes: TokenizerClasses) -> str:
    """The tokenizer's class in transformers, in lower case."""
    declared = config.word("tokenizer_class", "").removesuffix("fast")
    return (classes.actual or declared or classes.default).lower()


def is_heeded(name: str, classes: TokenizerClasses) -> bool:
    return name in map(str.lower, classes.heeded)


def cutter(tokens: set[str]) -> re.Pattern[str]:
    """Splits a text so that the odd parts are these tokens."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def substrings(text: str) -> set[str]:
    return {text[start:end] for end in range(len(text) + 1) for start in range(end)}
