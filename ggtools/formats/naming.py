"""GGUF's naming convention: BASENAME-SIZE-FINETUNE-VERSION-ENCODING.gguf.

The rules are those of gguf-py's metadata.py and utility.py, and tests hold them to that package.
Importing it would add a tenth to the time of a small conversion.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from ggtools.formats.checkpoint import Metadata
from ggtools.tensors import Tensor

_VERSION = re.compile(r"(v|iter)?\d+(\.\d+)*", re.IGNORECASE)
_ENCODING = re.compile(r"i?q\d(_\w)*|b?fp?(16|32)", re.IGNORECASE)
_SIZE = re.compile(r"(a|\d+x)?\d+([._]\d+)?[kmbt]\d?", re.IGNORECASE)
_PLAIN_SIZE = re.compile(r"([\d.]+)([KMBT])")
_SIZE_WORDS = ("small", "mini", "medium", "large", "xl", "xxl")
_FINETUNE_WORDS = ("chat", "instruct", "vision", "lora")
_UNITS = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3}
_LONGEST_STEM = 150
"""In bytes. File systems allow 255, and a part's or a temporary file's name adds to it."""


class _Kind(Enum):
    WORD = auto()
    VERSION = auto()
    ENCODING = auto()
    SIZE = auto()
    FINETUNE = auto()


@dataclass(frozen=True)
class NameParts:
    """What a name such as Mistral-7B-Instruct-v0.2 says. Each is empty if it is not there."""

    basename: str = ""
    size_label: str = ""
    finetune: str = ""
    version: str = ""


def title_case(name: str) -> str:
    """Words that have capitals, numbers and versions stay as they are."""

    def capitalized(word: str) -> str:
        is_number = re.match(r"\d|v\d+(\.\d+)*$", word)
        return word.title() if word.islower() and not is_number else word

    return " ".join(map(capitalized, name.replace("-", " ").split()))


def _size(word: str, parameters: int) -> tuple[str, _Kind]:
    word = re.sub(r"(\D)(\d)$", r".\2\1", word.replace("_", "."))  # BLOOM's 7b1 is 7.1B.
    word = word[:-1] + word[-1].upper()
    plain = _PLAIN_SIZE.fullmatch(word)
    if parameters and plain and word.count(".") < 2:
        stated = float(plain[1]) * _UNITS[plain[2]]
        if abs(stated - parameters) > 7 * parameters // 8:
            return word.lower(), _Kind.FINETUNE  # A context length, such as 128k.
    return word, _Kind.SIZE


def _classify(word: str, is_first: bool, parameters: int) -> tuple[str, _Kind]:
    if _VERSION.fullmatch(word):
        return word, _Kind.VERSION
    if _ENCODING.fullmatch(word):
        return word, _Kind.ENCODING
    if is_first:
        return word, _Kind.WORD
    if _SIZE.fullmatch(word):
        return _size(word, parameters)
    if word.lower() in _SIZE_WORDS:
        return word, _Kind.SIZE
    return word, _Kind.FINETUNE if word.lower() in _FINETUNE_WORDS else _Kind.WORD


def _basename_length(words: list[tuple[str, _Kind]]) -> int:
    """It is the leading words and numbers, less any numbers at their end."""

    def may_belong(item: tuple[str, _Kind]) -> bool:
        word, kind = item
        return kind == _Kind.VERSION or (kind == _Kind.WORD and word[0].isalpha())

    length = len(list(itertools.takewhile(may_belong, words)))
    while length == len(words) > 0 and words[-1][1] == _Kind.VERSION:
        words = words[:-1]
        length -= 1
    return length


def name_parts(name: str, parameters: int = 0) -> NameParts:
    """`parameters`, if they are known, tell a size from a context length."""
    if " " in name:
        return NameParts()
    pieces = filter(None, name.split("-"))
    words = [_classify(word, index == 0, parameters) for index, word in enumerate(pieces)]
    if any(kind == _Kind.SIZE and not word.isalpha() for word, kind in words):
        # Beside a number, a word such as "mini" is part of the name.
        words = [(w, _Kind.WORD if k == _Kind.SIZE and w.isalpha() else k) for w, k in words]
    length = _basename_length(words)

    def rest(*kinds: _Kind) -> list[str]:
        return [word for word, kind in words[length:] if kind in kinds]

    if not rest(_Kind.SIZE, _Kind.WORD, _Kind.FINETUNE, _Kind.VERSION):
        return NameParts()
    return NameParts(
        basename="-".join(word for word, _ in words[:length]),
        size_label="-".join(dict.fromkeys(rest(_Kind.SIZE))),
        finetune="-".join(rest(_Kind.WORD, _Kind.FINETUNE)),
        version="-".join(rest(_Kind.VERSION)),
    )


def _rounded(count: int) -> str:
    """To two digits or more: 1.7B, 135M."""
    letter = next((letter for letter, unit in _UNITS.items() if count > unit), "K")
    scaled = count / _UNITS[letter]
    decimals = max(2 - len(str(round(scaled)).lstrip("0")), 0)
    return f"{scaled:.{decimals}f}{letter}"


def size_label(tensors: Mapping[str, Tensor]) -> str:
    """With experts: their number, times the size of the model with just one."""
    stacks = {n: t.shape[0] for n, t in tensors.items() if "_exps." in n and len(t.shape) > 2}
    count = sum(tensor.count // stacks.get(name, 1) for name, tensor in tensors.items())
    experts = f"{sum(stacks.values()) // len(stacks)}x" if stacks else ""
    return experts + _rounded(count)


def file_stem(metadata: Metadata) -> str:
    """The conventional name, up to the encoding. One harmless word, whatever the keys hold."""

    def text(key: str) -> str:
        value = metadata.get(f"general.{key}")
        return value if isinstance(value, str) else ""

    finetune = text("finetune").split("-")
    if text("type") == "adapter":  # Its name ends in LoRA anyway.
        finetune = [word for word in finetune if word.lower() != "lora"]
    start = text("basename") or text("name") or "ggml-model"
    stem = "-".join([start, text("size_label"), *finetune, text("version")])
    stem = re.sub(r"[^\w.+]+", "-", stem).encode()[:_LONGEST_STEM].decode(errors="ignore")
    return stem.strip(".-") or "ggml-model"
