"""The tokenizer that llama.cpp builds from a file's keys. It knows nothing of any source."""

from ggtools.tokenizer.runtime.tokenizer import (
    RuntimeTokenizer,
    has_tokenizer,
    knows_pre_tokenizer,
    takes_pre_tokenizer,
)

__all__ = ["RuntimeTokenizer", "has_tokenizer", "knows_pre_tokenizer", "takes_pre_tokenizer"]
