"""Each kind's conversion, both ways."""

from ggtools.tokenizer.byte_level import convert as byte_level
from ggtools.tokenizer.byte_level.source import ByteLevelPieces
from ggtools.tokenizer.common.convert import Reader, Writer
from ggtools.tokenizer.common.source import Pieces
from ggtools.tokenizer.sentencepiece import convert as sentencepiece
from ggtools.tokenizer.sentencepiece.source import SentencePieces

WRITERS: dict[type[Pieces], Writer] = {
    ByteLevelPieces: byte_level.write,
    SentencePieces: sentencepiece.write,
}
READERS: dict[str, Reader] = byte_level.READERS | sentencepiece.READERS
"""By tokenizer.ggml.model."""
