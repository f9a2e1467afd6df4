"""What a model gives, if not the next token: a vector for a text, or scores."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

from ggtools.tensors import Tensor

Pooling: TypeAlias = Literal["mean", "cls", "last", "rank"]
MODULES = "modules.json"
"""sentence-transformers' list of what follows the model."""
SCORE = "score.weight"
"""The head of a decoder that was saved for sequence classification."""


def dense_name(index: int) -> str:
    """What the tensors of a task's dense module are called."""
    return f"dense.{index}"


class Task(NamedTuple):
    pooling: Pooling
    """As llama.cpp's --pooling names it. "rank" is a reranker's or a classifier's head."""
    labels: tuple[str, ...] = ()
    """One for each score."""
    answers: tuple[int, ...] = ()
    """The tokens whose logits are the scores, where a language model's head gives them."""
    dense_sizes: tuple[int, ...] = ()
    """The output size of each linear module that follows the pooling."""
    tensors: Mapping[str, Tensor] = MappingProxyType({})
    """Of those modules, which have files of their own."""
    lowercase: bool = False
    """Whether texts are put in lower case before the tokenizer sees them."""
    unheld: Mapping[str, Any] = MappingProxyType({})
    """sentence-transformers' settings that no GGUF key carries, for `export`."""
    is_guessed: bool = False
    """Whether the pooling is only sentence-transformers' default."""

    @property
    def ranks(self) -> bool:
        return self.pooling == "rank"
