"""A model folder's tokenizer, gathered from the many files that can describe it."""

from ggtools.source.tokenizer.reading import read_tokenizer
from ggtools.source.tokenizer.tokenizer import Added, SourceTokenizer

__all__ = ["Added", "SourceTokenizer", "read_tokenizer"]
