"""The tokenizer that llama.cpp builds from a file's keys, after its src/llama-vocab.cpp."""

import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from ggtools.chat import ChatTemplate
from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Strings
from ggtools.formats.header import Header
from ggtools.formats.sampling import read_sampling
from ggtools.formats.tokens import CUT_OUT, PREFIX, SPACE, SUPPRESSED, TEMPLATE, TokenType
from ggtools.model.from_gguf.special_tokens import SpecialTokens
from ggtools.model.from_gguf.splitting import RULES, Rule, UnknownSplittingError

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + n) for n, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}
_LETTER_BYTES = {letter: byte for byte, letter in _BYTE_LETTERS.items()}
_BLANKS = " \t\n\r\f\v"
# Read for every tokenizer, so a wrong type stops the load. They change none of our models' ids.
_IDLE_FLAGS = (
    "add_sep_token",
    "clean_spaces",
    "dna_auto_tags",
    "normalizer.lowercase",
    "normalizer.nfc",
    "normalizer.strip_accents",
    "remove_extra_whitespaces",
)
_SCHEME = PREFIX + "metaspace.prepend_scheme"


def _merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Join neighbours, lowest rank and then leftmost first, until none has a rank."""
    symbols, end = list(word), len(word)
    following, preceding = list(range(1, end + 1)), list(range(-1, end - 1))
    queue: list[tuple[float, int, str, str]] = []

    def offer(left: int) -> None:
        if left >= 0 and following[left] < end:
            pair = symbols[left], symbols[following[left]]
            if (order := rank(*pair)) is not None:
                heapq.heappush(queue, (order, left, *pair))

    for left in range(end):
        offer(left)
    while queue:
        _, left, first, second = heapq.heappop(queue)
        right = following[left]
        if right < end and (symbols[left], symbols[right]) == (first, second):
            symbols[left], symbols[right] = first + second, ""
            following[left] = following[right]
            if following[left] < end:
                preceding[following[left]] = left
            offer(preceding[left])
            offer(left)
    return [symbol for symbol in symbols if symbol]


def has_tokenizer(header: Header) -> bool:
    return header.text(PREFIX + "model") not in ("none", "no_vocab")


class RuntimeTokenizer:
    """Text to ids and back. `encode` adds no BOS: that is `before`."""

    def __init__(self, header: Header) -> None:
        self.header, self.model = header, header.text(PREFIX + "model")
        if self.model not in ("gpt2", "llama", "gemma4"):
            raise GGToolsError(
                f"the file's tokenizer model is {self.model!r}, which ggtools cannot run"
            )
        self._read_tokens()
        self._read_rules()
        self._read_special_tokens()
        self._read_stripping()
        listed = header.items(SUPPRESSED, "INT32", default=[])
        self.suppressed = {index for index in listed if 0 <= index < len(self.texts)}
        self.sampling = read_sampling(header.checkpoint.metadata)

    def _read_tokens(self) -> None:
        stored = self.header.items(PREFIX + "tokens", "STRING")
        self.texts: list[str] = [text or f"[EMPTY_{i}]" for i, text in enumerate(stored)]
        self.ids = {text: index for index, text in enumerate(self.texts)}
        if len(self.ids) < len(self.texts):
            raise self.header.error(PREFIX + "tokens", "holds a token twice")
        self.types = self._per_token("token_type", TokenType.NORMAL, "INT32")
        self.scores = self._per_token("scores", 0, "FLOAT32", "INT32")

    def _per_token(self, key: str, default: int, *kinds: str) -> list[float]:
        count = len(self.texts)
        values = self.header.items(PREFIX + key, *kinds, default=[default] * count)
        if len(values) < count:
            raise self.header.error(PREFIX + key, f"has {len(values)} items for {count} tokens")
        return values[:count]

    def _read_rules(self) -> None:
        header = self.header
        if self.model != "llama":
            key = PREFIX + "merges"
            if not isinstance(header.checkpoint.metadata.get(key), Strings):
                header.items(key, "STRING")  # Raises. Sound merges are decoded only when needed.
        pre = header.text(PREFIX + "pre", "") or "default"
        self.pre = pre if self.model == "gpt2" else ""
        self.space_prefix = header.flag(PREFIX + "add_space_prefix", True) and self.model == "llama"
        scheme = header.text(_SCHEME, "never")
        if scheme not in ("never", "first") and (scheme, self.model) != ("always", "llama"):
            raise header.error(_SCHEME, f"is {scheme!r}, which this tokenizer model does not take")
        self.marks_start = scheme == "first" and self.model != "llama"
        for name in _IDLE_FLAGS:
            header.flag(PREFIX + name, False)
        header.count(PREFIX + "token_type_count", 0)

    def _read_special_tokens(self) -> None:
        header = self.header
        self.special = SpecialTokens(header, self.model, self.ids)
        self.bos = self.special.roles.get("bos", -1)
        self.eos = self.special.roles.get("eos", -1)
        self.stops = self.special.stops
        usual = self.model != "gpt2" or (self.pre in RULES and self.rule.whole_words)
        adds_bos = header.flag(PREFIX + "add_bos_token", usual) or self.model == "gemma4"
        self.before = [self.bos] if adds_bos and self.bos >= 0 else []
        self.after = [self.eos] if header.flag(PREFIX + "add_eos_token", False) else []
        forced = self.special.forced_types
        cut = [self.texts[i] for i, kind in enumerate(self.types) if forced.get(i, kind) in CUT_OUT]
        self.cut = sorted(cut, key=lambda text: (-len(text.encode(errors="replace")), text))

    def _read_stripping(self) -> None:
        """No key says which tokens swallow the spaces beside them: the model's name does."""
        name = self.header.text("general.name", "").lower()
        self.stripping: set[str] = set()
        self.stripping_before: set[str] = set()
        if re.search("phi-?3", name):
            plain = {"<unk>", "<s>", "<|endoftext|>"}
            if not self.ids.keys() >= plain | {"</s>"}:
                raise self.header.error(
                    "general.name", "makes llama.cpp expect Phi-3's tokens, which are absent"
                )
            self.stripping = set(self.cut) - plain
        elif "modern-bert" in name:
            self.stripping_before = {"[MASK]"}

    @property
    def chat(self) -> ChatTemplate | None:
        ends = (self.texts[index] if index >= 0 else "" for index in (self.bos, self.eos))
        return ChatTemplate(self.header.text(TEMPLATE), *ends) if TEMPLATE in self.header else None

    @cached_property
    def merges(self) -> list[str]:
        return self.header.items(PREFIX + "merges", "STRING") if self.model != "llama" else []

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {merge: rank for rank, merge in reversed(list(enumerate(self.merges)))}

    @property
    def rule(self) -> Rule:
        if self.pre not in RULES:
            raise UnknownSplittingError(
                f"{PREFIX}pre is {self.pre!r}, a pre-tokenizer that ggtools does not know"
            )
        return RULES[self.pre]

    def _fragments(self, text: str) -> list[str | int]:
        """Special tokens are cut out one kind at a time, the longest first."""
        fragments: list[str | int] = [text]
        for token in (token for token in self.cut if token in text):
            fragments = [piece for each in fragments for piece in self._cut_out(each, token)]
        return [fragment for fragment in fragments if fragment != ""]

    def _cut_out(self, fragment: str | int, token: str) -> Iterator[str | int]:
        if isinstance(fragment, int):
            yield fragment
            return
        parts = fragment.split(token)
        if token in self.stripping_before:
            parts[:-1] = [part.rstrip(_BLANKS) for part in parts[:-1]]
        yield parts[0]
        for part in parts[1:]:
            yield self.ids[token]
            yield part.lstrip(_BLANKS) if token in self.stripping else part

    def _with_bytes(self, symbols: list[str]) -> Iterator[int]:
        for symbol in symbols:
            if symbol in self.ids:
                yield self.ids[symbol]
                continue
            for byte in symbol.encode(errors="replace"):
                spellings = [] if self.model == "gpt2" else [f"<0x{byte:02X}>"]
                spellings += [chr(byte)] * (byte < 128)
                yield from [self.ids[text] for text in spellings if text in self.ids][:1]

    def _by_rank(self, left: str, right: str) -> int | None:
        return self._ranks.get(f"{left} {right}")

    def _by_score(self, left: str, right: str) -> float | None:
        return -self.scores[self.ids[left + right]] if left + right in self.ids else None

    def _symbols(self, text: str) -> list[str]:
        if self.model == "llama":
            return _merge((" " * self.space_prefix + text).replace(" ", SPACE), self._by_score)
        if self.model == "gemma4":
            words = re.findall(r"[^\n]+|\n+", text.replace(" ", SPACE))
            whole = [word for word in words if word[0] == "\n"]
        else:
            words = [
                word.encode(errors="replace").decode("latin-1").translate(_BYTE_LETTERS)
                for word in self.rule.split(text)
            ]
            whole = words if self.rule.whole_words else []
        known = {word: [word] for word in whole if word in self.ids}
        for word in words:
            if word not in known:
                known[word] = _merge(word, self._by_rank)
        return [symbol for word in words for symbol in known[word]]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        fragments = self._fragments(text)
        if self.marks_start and fragments and isinstance(first := fragments[0], str):
            marks = (SPACE, " ") if self.model == "gemma4" else SPACE
            fragments[0] = first if first.startswith(marks) else SPACE + first
        for fragment in fragments:
            if isinstance(fragment, int):
                ids.append(fragment)
            else:
                ids += self._with_bytes(self._symbols(fragment))
        return ids

    def _bytes(self, index: int) -> bytes:
        text, kind = self.texts[index], self.types[index]
        if kind == TokenType.BYTE and (match := re.fullmatch("<0x([0-9A-F]{2})>", text)):
            return bytes.fromhex(match[1])
        if kind != TokenType.NORMAL:
            return b"" if kind == TokenType.UNUSED else text.encode(errors="replace")
        if self.model == "gpt2":
            return bytes(_LETTER_BYTES.get(letter, 63) for letter in text)
        return text.replace(SPACE, " ").encode(errors="replace")

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._bytes, ids)).decode(errors="replace")
