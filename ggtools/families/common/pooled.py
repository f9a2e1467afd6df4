"""The keys and tensors of an embedder's or a reranker's head (build_pooling, in llama.cpp's
src/llama-graph.cpp)."""

from collections.abc import Sequence

import numpy as np

from ggtools.families.common.blueprint import Blueprint
from ggtools.families.common.rules import Axis, Transform
from ggtools.formats.checkpoint import Strings
from ggtools.formats.key_types import POOLING_TYPES
from ggtools.formats.tokens import template_key
from ggtools.source.loading import HEAD
from ggtools.source.task import SCORE, Task, dense_name
from ggtools.tensors import InMemory, Stacked, Tensor, widened

CLASSIFIER = "cls.output"


def set_pooling(blueprint: Blueprint, pooling: str, key: str = "pooling_type") -> None:
    blueprint.set_key(key, POOLING_TYPES.index(pooling))


def set_labels(blueprint: Blueprint, labels: Sequence[str]) -> None:
    blueprint.keys[f"{blueprint.architecture}.classifier.output_labels"] = Strings.of(labels)


def add_dense_modules(blueprint: Blueprint, task: Task, with_bias: bool) -> None:
    """llama.cpp numbers them as sentence-transformers' folders, from 2."""
    inputs = blueprint.config.hidden_size
    for index, size in enumerate(task.dense_sizes):
        source = dense_name(index)
        target = f"dense_{index + 2}"
        blueprint.add(f"{source}.weight", f"{target}.weight", (size, inputs))
        if with_bias and f"{source}.bias" in task.tensors:
            blueprint.add(f"{source}.bias", f"{target}.bias", (size,))
        inputs = size


def _above_zeros(row: Tensor) -> Tensor:
    zeros = InMemory.of(np.zeros(row.shape, np.float32))
    return Stacked([widened(row), zeros], (2, row.columns))


def add_softmax_classifier(blueprint: Blueprint, task: Task, template: str) -> None:
    """For a decoder. A softmax always follows, so a lone score is set against zero: a sigmoid."""
    config = blueprint.config
    width = config.hidden_size
    target = f"{CLASSIFIER}.weight"
    labels = task.labels
    if task.answers:

        def answers(head: Tensor) -> Tensor:
            return Stacked([head.part(i, i + 1) for i in task.answers], (len(labels), width))

        source = HEAD if blueprint.has_head else config.embedding_name
        picking = Transform(Axis.ROWS, answers, lambda tensor: tensor)
        blueprint.add(source, target, (2, width), picking, (config.vocab_size, width))
    elif len(labels) == 1:
        labels = (*labels, f"not {labels[0]}")
        padding = Transform(Axis.ROWS, _above_zeros, lambda tensor: tensor.part(0, 1))
        blueprint.add(SCORE, target, (2, width), padding, (1, width))
    else:
        blueprint.add(SCORE, target, (len(labels), width))
    set_labels(blueprint, labels)
    blueprint.keys[template_key("rerank")] = template
    blueprint.notes.append(
        "llama.cpp's --rerank will use the prompt of this family's released rerankers. If yours "
        f"was trained with another, set {template_key('rerank')}"
    )
