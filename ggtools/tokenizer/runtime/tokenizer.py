"""What llama.cpp does around every tokenizer model, after src/llama-vocab.cpp."""

import copy
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ggtools.chat import ChatTemplate
from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Strings
from ggtools.formats.header import Header
from ggtools.formats.sampling import read_sampling
from ggtools.formats.tokens import (
    CHARACTER_RULES,
    CUT_OUT,
    LINE_RULES,
    PREFIX,
    SUPPRESSED,
    TEMPLATE,
    TokenType,
)
from ggtools.tokenizer.byte_level.pre_tokenizers import PRE_TOKENIZERS
from ggtools.tokenizer.common.kinds import modules_of_kinds
from ggtools.tokenizer.common.runtime import (
    TokenizerModel,
    model_name,
    read_per_token,
    read_strings,
)
from ggtools.tokenizer.common.string_index import StringIndex
from ggtools.tokenizer.runtime.special_tokens import SpecialTokens

_BLANKS = " \t\n\r\f\v"
# Read for every model, so a wrong type stops the load, whether or not the model heeds them.
_FLAGS = (
    "add_sep_token",
    "add_space_prefix",
    "clean_spaces",
    "dna_auto_tags",
    "normalizer.lowercase",
    "normalizer.nfc",
    "normalizer.strip_accents",
    "remove_extra_whitespaces",
)
# By tokenizer.ggml.pre or by architecture, in llama_vocab::impl::load.
_ADDS_SEPARATOR = ("roberta-bpe", "jina-v1-en", "jina-v2-code")
_MASK_LSTRIP = (
    "jina-v2-de",
    "jina-v2-es",
    "jina-v2-code",
    "mmbert",
    "nomic-bert-moe",
    "jina-bert-v3",
)


def has_tokenizer(header: Header) -> bool:
    return header.text(PREFIX + "model") not in ("none", "no_vocab")


def takes_pre_tokenizer(header: Header) -> bool:
    """Only BPE does. Other tokenizers ignore tokenizer.ggml.pre."""
    return header.text(PREFIX + "model") == "gpt2"


def knows_pre_tokenizer(name: str) -> bool:
    """Whether llama.cpp loads a BPE tokenizer with this tokenizer.ggml.pre."""
    return name in PRE_TOKENIZERS or name in ("", *LINE_RULES, *CHARACTER_RULES)


def _model_class(header: Header) -> type[TokenizerModel]:
    name = model_name(header)
    for module in modules_of_kinds("runtime"):
        models: dict[str, type[TokenizerModel]] = module.MODELS
        if name in models:
            return models[name]
    raise GGToolsError(f"the file's tokenizer model is {name!r}, which ggtools cannot run")


def _read_tokens(header: Header) -> StringIndex:
    ids = StringIndex(read_strings(header, PREFIX + "tokens"))
    if not ids.lengths.all():
        named = (text or f"[EMPTY_{index}]" for index, text in enumerate(ids))
        ids = StringIndex(Strings.of(named))
    if ids.has_duplicates():
        raise header.error(PREFIX + "tokens", "holds a token twice")
    return ids


def _check_key_types(header: Header) -> None:
    for name in _FLAGS:
        header.flag(PREFIX + name, False)
    header.count(PREFIX + "token_type_count", 0)


class RuntimeTokenizer:
    """Text to ids and back. `encode` adds no BOS: that is `before`."""

    def __init__(self, header: Header) -> None:
        model_class = _model_class(header)
        self.header = header
        self.ids = _read_tokens(header)
        self.texts: Sequence[str] = self.ids.strings
        """Reading any item decodes them all. `ids.text_at` does not."""
        count = len(self.ids)
        self.types = read_per_token(header, PREFIX + "token_type", count, TokenType.NORMAL, "INT32")
        self.model = model_class(header, self.ids)
        _check_key_types(header)

        self.special = SpecialTokens(header, self.ids, self.model.default_ids, self.model.pre)
        self.bos = self.special.roles.get("bos", -1)
        self.eos = self.special.roles.get("eos", -1)
        self.stops = self.special.stops
        self.before = [self.bos] if self._adds_bos() and self.bos >= 0 else []
        adds_eos = header.flag(PREFIX + "add_eos_token", self.model.adds_eos_by_default)
        separator = self.special.roles.get("seperator", -1)
        end = [self.eos if self.eos >= 0 else separator] if adds_eos else []
        role = self.model.always_ends_with
        self.after = [self.special.roles.get(role, -1)] if role else end
        self.pair_marks = end + ([separator] if self._adds_separator() else []), end
        """What llama.cpp's server puts after a query, and after its document."""

        self.cut_out = self._tokens_to_cut_out()
        """The tokens that are found in a text before it is split, with their ids."""
        self.rstrip: set[str] = set()
        self.lstrip: set[str] = set()
        self._find_stripping_tokens()

        listed = header.items(SUPPRESSED, "INT32", default=[])
        self.suppressed = {index for index in listed if 0 <= index < count}
        self.sampling = read_sampling(header.checkpoint.metadata)

    def _adds_bos(self) -> bool:
        stated = self.header.flag(PREFIX + "add_bos_token", self.model.adds_bos_by_default)
        return stated or self.model.always_adds_bos

    def _adds_separator(self) -> bool:
        usual = self.model.adds_separator_by_default or self.model.pre in _ADDS_SEPARATOR
        return self.header.flag(PREFIX + "add_sep_token", usual)

    def _tokens_to_cut_out(self) -> dict[str, int]:
        types = self.types.copy()
        for index, forced in self.special.forced_types.items():
            types[index] = forced
        is_cut_out = np.logical_or.reduce([types == each.value for each in CUT_OUT])
        return {self.ids.text_at(index): index for index in np.flatnonzero(is_cut_out).tolist()}

    def _find_stripping_tokens(self) -> None:
        """No key says which tokens swallow the spaces beside them: names do."""
        name = self.header.text("general.name", "").lower()
        architecture = self.header.text("general.architecture", "")
        if self.model.pre in _MASK_LSTRIP or architecture in _MASK_LSTRIP:
            self.lstrip = {"<mask>"}
        elif re.search("phi-?3", name):
            self.rstrip = self._phi3s_tokens_with_rstrip()
        elif "modern-bert" in name:
            self.lstrip = {"[MASK]"}

    def _phi3s_tokens_with_rstrip(self) -> set[str]:
        plain = {"<unk>", "<s>", "<|endoftext|>"}
        if not all(text in self.ids for text in (*plain, "</s>")):
            problem = "makes llama.cpp expect Phi-3's tokens, which are absent"
            raise self.header.error("general.name", problem)
        return self.cut_out.keys() - plain

    def with_space_prefix(self, space_prefix: bool) -> "RuntimeTokenizer":
        """The tokenizer of a file that has this add_space_prefix."""
        changed = copy.copy(self)
        changed.model = copy.copy(self.model)
        changed.model.space_prefix = space_prefix
        return changed

    @property
    def chat(self) -> ChatTemplate | None:
        if TEMPLATE not in self.header:
            return None
        bos = self.ids.text_at(self.bos) if self.bos >= 0 else ""
        eos = self.ids.text_at(self.eos) if self.eos >= 0 else ""
        return ChatTemplate(self.header.text(TEMPLATE), bos, eos)

    def _partition(self, text: str) -> list[str | int]:
        """tokenizer_st_partition: special tokens are cut out one at a time, the longest first."""
        present = [token for token in self.cut_out if token in text]
        present.sort(key=lambda token: (-len(token.encode(errors="replace")), token))
        fragments: list[str | int] = [text]
        for token in present:
            fragments = [piece for each in fragments for piece in self._split_at(token, each)]
        return [fragment for fragment in fragments if fragment != ""]

    def _split_at(self, token: str, fragment: str | int) -> Iterator[str | int]:
        if isinstance(fragment, int):
            yield fragment
            return
        parts = fragment.split(token)
        if token in self.lstrip:
            parts[:-1] = [part.rstrip(_BLANKS) for part in parts[:-1]]
        yield parts[0]
        for part in parts[1:]:
            yield self.cut_out[token]
            yield part.lstrip(_BLANKS) if token in self.rstrip else part

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for position, fragment in enumerate(self._partition(text)):
            if isinstance(fragment, int):
                ids.append(fragment)
            else:
                ids += self.model.encode(fragment, is_first=position == 0)
        return ids

    def _token_bytes(self, index: int) -> bytes:
        """token_to_piece, with special tokens shown."""
        text = self.ids.text_at(index)
        token_type = self.types.item(index)
        if token_type == TokenType.NORMAL:
            return self.model.token_bytes(text)
        if token_type == TokenType.UNUSED:
            return b""
        if token_type == TokenType.BYTE and (match := re.fullmatch("<0x([0-9A-F]{2})>", text)):
            return bytes.fromhex(match[1])
        return text.encode(errors="replace")

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._token_bytes, ids)).decode(errors="replace")
