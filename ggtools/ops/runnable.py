"""A model and its tokenizer, ready for the forward pass, from a folder or a GGUF file."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.formats.header import Header
from ggtools.formats.locate import locate, read_single_model
from ggtools.model import from_gguf, from_hf
from ggtools.model.from_gguf.tokenizer import RuntimeTokenizer, has_tokenizer
from ggtools.model.network import Model
from ggtools.source.loading import Source, load_source
from ggtools.source.tokenizer import read_tokenizer
from ggtools.source.tokenizer.encoding import SourceEncoder
from ggtools.source.tokenizer.pieces import NoTokenizerError

Tokenizer: TypeAlias = SourceEncoder | RuntimeTokenizer

SEQUENCE_LENGTH = 512
_CHARACTERS_PER_TOKEN = 12  # Generous: only so that a huge text is not tokenized whole.


@dataclass(frozen=True)
class Runnable:
    model: Model
    origin: Source | Checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        origin = self.origin
        if isinstance(origin, Checkpoint):
            header = Header(origin)
            return RuntimeTokenizer(header) if has_tokenizer(header) else None
        try:
            return SourceEncoder(read_tokenizer(origin.folder, origin.config, origin.adapter))
        except NoTokenizerError:
            return None


def runnable(origin: Source | Checkpoint) -> Runnable:
    if isinstance(origin, Checkpoint):
        return Runnable(from_gguf.build(origin), origin)
    return Runnable(from_hf.build(origin.config, origin.tensors), origin)


def open_runnable(name: StrPath, lora: StrPath | None = None) -> Runnable:
    place = locate(name)
    if isinstance(place, Folder):
        return runnable(load_source(place, lora))
    if lora is not None:
        raise GGToolsError(f"{place} is a file; --lora needs the model's folder")
    return runnable(read_single_model(place))


def sequences(
    tokenizer: Tokenizer, text: str, count: int, context: int, length: int = SEQUENCE_LENGTH
) -> np.ndarray:
    """Up to `count` ids from a text's start, in equal sequences that begin as prompts do."""
    ids, before = tokenizer.encode(text[: count * _CHARACTERS_PER_TOKEN]), tokenizer.before
    if not ids:
        raise GGToolsError("the text is empty")
    body = max(min(length, context, count, len(ids) + len(before)) - len(before), 1)
    rows = max(min(len(ids) // body, count // (body + len(before))), 1)
    return np.array(
        [(before + ids[row * body : (row + 1) * body])[-context:] for row in range(rows)]
    )
