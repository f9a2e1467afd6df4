"""What llama.cpp does with byte-level BPE, after llm_tokenizer_bpe in src/llama-vocab.cpp."""

import re
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from ggtools.formats.tokens import NOT_LOWER, NOT_UPPER, PREFIX, SPACE
from ggtools.tokenizer.common.runtime import MergeListModel, TokenizerModel, UnknownSplittingError

# unicode_byte_to_utf8_map in src/unicode.cpp: each byte is spelled as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)).difference(_PRINTABLE))
_BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE}
_BYTE_LETTERS |= {byte: chr(256 + place) for place, byte in enumerate(_UNPRINTABLE)}
_LETTER_BYTES = {letter: byte for byte, letter in _BYTE_LETTERS.items()}

_CONTRACTIONS = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LETTER = r"\p{L}"
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DEFAULT = (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")
_DEEPSEEK = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
)
# Unicode's categories, as far as they lie in ASCII. It has no marks.
_ASCII_CATEGORIES = {
    r"\p{L}": "A-Za-z",
    r"\p{M}": "",
    r"\p{N}": "0-9",
    r"\p{P}": re.escape("!\"#%&'()*,-./:;?@[\\]_{}"),
    r"\p{S}": re.escape("$+<=>^`|~"),
}
_SET_OR_CATEGORY = r"\[(?:\\.|[^\]\\])+\]|\\p\{\w\}"


def _words(letters: str, digits: str) -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTIONS}|{_LEAD}[{letters}]+|{digits}|{others}|{_BLANKS}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{NOT_LOWER}*{NOT_UPPER}+{ending}|{_LEAD}{NOT_LOWER}+{NOT_UPPER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


def _in_ascii(match: re.Match[str]) -> str:
    characters = match[0] if match[0].startswith("[") else f"[{match[0]}]"
    for category, members in _ASCII_CATEGORIES.items():
        characters = characters.replace(category, members)
    return characters


class PreTokenizer(NamedTuple):
    names: str
    """The values of tokenizer.ggml.pre that select it, with spaces between them."""
    patterns: tuple[str, ...]
    """Each splits the words of the one before."""
    ignore_merges: bool = False
    """A word that is in the vocabulary skips merging. These also add BOS by default."""
    drops_ignore_merges: bool = False

    def split(self, text: str) -> list[str]:
        words = [text]
        for pattern in self.patterns:
            if text.isascii():  # Importing `regex` takes longer than tokenizing a short text.
                in_ascii = re.sub(_SET_OR_CATEGORY, _in_ascii, pattern)
                compiled = re.compile(f"({in_ascii})", re.ASCII)
            else:
                import regex

                compiled = regex.compile(f"({pattern})")
            words = [part for word in words for part in compiled.split(word) if part]
        return words


_PRE_TOKENIZERS = (
    PreTokenizer("default", _DEFAULT),
    PreTokenizer("gpt-2 phi-2 exaone4 mpt olmo jais roberta-bpe modern-bert", (_GPT2,)),
    PreTokenizer("smollm starcoder refact command-r codeshell exaone", (_ONE_DIGIT, _GPT2)),
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3", (_words(_LETTER, _THREE_DIGITS),), ignore_merges=True
    ),
    PreTokenizer("dbrx smaug-bpe", (_words(_LETTER, _THREE_DIGITS),)),
    PreTokenizer("qwen2 deepseek-r1-qwen stablelm2", (_words(_LETTER, _ONE_DIGIT),)),
    PreTokenizer("qwen35", (_words(r"\p{L}\p{M}", _ONE_DIGIT),)),
    PreTokenizer("tekken pixtral", (_cased_words("", _ONE_DIGIT),), ignore_merges=True),
    PreTokenizer(
        "gpt-4o llama4",
        (_cased_words(f"{_CONTRACTIONS}?", _THREE_DIGITS),),
        drops_ignore_merges=True,
    ),
    PreTokenizer("deepseek-v3", _DEEPSEEK),
)
PRE_TOKENIZERS = {name: each for each in _PRE_TOKENIZERS for name in each.names.split()}


def _as_letters(word: str) -> str:
    return word.encode(errors="replace").decode("latin-1").translate(_BYTE_LETTERS)


class ByteLevelModel(MergeListModel):
    default_ids: ClassVar[dict[str, int]] = {"bos": 11, "eos": 11}

    @property
    def adds_bos_by_default(self) -> bool:
        return self.pre in PRE_TOKENIZERS and PRE_TOKENIZERS[self.pre].ignore_merges

    @property
    def drops_ignore_merges(self) -> bool:
        return self.pre in PRE_TOKENIZERS and PRE_TOKENIZERS[self.pre].drops_ignore_merges

    @property
    def deciding_keys(self) -> str:
        return "metaspace.prepend_scheme" if self.prepend_scheme == "first" else "pre"

    def check_known(self) -> None:
        if self.pre not in PRE_TOKENIZERS:
            raise UnknownSplittingError(
                f"{PREFIX}pre is {self.pre!r}, a pre-tokenizer that ggtools does not know"
            )

    def skips_merging(self, word: str) -> bool:
        return PRE_TOKENIZERS[self.pre].ignore_merges

    def encode(self, text: str, *, is_first: bool) -> Iterable[int]:
        self.check_known()
        if is_first and self.prepend_scheme == "first" and not text.startswith(SPACE):
            text = SPACE + text
        return self.word_ids([_as_letters(word) for word in PRE_TOKENIZERS[self.pre].split(text)])

    def token_bytes(self, token: str) -> bytes:
        return bytes(_LETTER_BYTES.get(letter, ord("?")) for letter in token)

    def byte_spellings(self, byte: int) -> list[str]:
        return [chr(byte)] if chr(byte).isascii() else []


MODELS: dict[str, type[TokenizerModel]] = {"gpt2": ByteLevelModel}
