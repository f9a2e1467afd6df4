"""A model folder's tokenizer, gathered from the many files that can describe it."""

from ggtools.tokenizer.common.source import AddedToken, SourceTokenizer
from ggtools.tokenizer.source.encoding import SourceEncoder
from ggtools.tokenizer.source.files import NoTokenizerError
from ggtools.tokenizer.source.reading import read_tokenizer

__all__ = ["AddedToken", "NoTokenizerError", "SourceEncoder", "SourceTokenizer", "read_tokenizer"]
