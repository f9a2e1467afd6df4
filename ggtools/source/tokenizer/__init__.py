"""A model folder's tokenizer, gathered from the many files that can describe it."""

from ggtools.source.tokenizer.reading import Added, SourceTokenizer, read_tokenizer

__all__ = ["Added", "SourceTokenizer", "read_tokenizer"]
