"""Everything that a GGUF file of one model holds, worked out from config.json alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ggtools.errors import GGToolsError, listing, needs_recent_runtime
from ggtools.families.common.rules import SAME, Pool, Rule, Transform, scale
from ggtools.formats.checkpoint import Metadata, plain
from ggtools.formats.key_types import model_value
from ggtools.source.config import Config
from ggtools.tensors import Shape, Tensor


class Blueprint:
    architecture: ClassVar[str]
    """llama.cpp's name, as in general.architecture."""

    def __init__(self, config: Config, has_head: bool) -> None:
        self.config = config
        self.has_head = has_head
        """Whether the source has an output matrix apart from its embedding."""
        self.keys: Metadata = {}
        self.rules: list[Rule] = []
        self.constants: dict[str, Tensor] = {}
        """Tensors that come from the settings."""
        self.ignored: set[str] = set()
        """Names, in either format, of tensors that nothing reads but released checkpoints hold."""
        self.notes: list[str] = []
        self.obstacles: list[GGToolsError] = []
        """Refusals that have no bearing on the model's size."""
        self.inexpressible: set[str] = set()
        """Keys of config.json that no GGUF key carries. Export gets them back from our own key."""

    def __contains__(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.keys

    def set_key(self, key: str, value: float | str | Sequence[int]) -> None:
        """Add a key under the architecture's prefix, in the type that llama.cpp demands."""
        self.keys[f"{self.architecture}.{key}"] = model_value(key, value)

    def add(
        self,
        source: str,
        target: str,
        shape: Shape,
        transform: Transform = SAME,
        stored_shape: Shape | None = None,
    ) -> None:
        self.rules.append(Rule(source, target, shape, transform, stored_shape))

    def fold(self, multipliers: Mapping[str, float | np.ndarray]) -> None:
        def folded(rule: Rule) -> Rule:
            for ending, factors in multipliers.items():
                if f".{rule.target}".endswith(f".{ending}"):
                    return replace(rule, transform=rule.transform.then(scale(factors)))
            return rule

        self.rules = list(map(folded, self.rules))

    def need_recent_runtime(self, feature: str) -> None:
        self.notes.append(needs_recent_runtime(feature))

    def refusal(self, key: str, needed: str) -> GGToolsError:
        return self.config.error(key, f"but llama.cpp's {self.architecture} {needed}")

    def forbid(self, *keys: str) -> None:
        """Refuse features that the runtime lacks, if they are switched on."""
        for key in keys:
            if self.config.values.get(key):
                raise self.refusal(key, "has no such feature")

    def forbid_own_head(self) -> None:
        if not self.has_head:
            return
        if self.config.untied_by_adapter:
            raise GGToolsError(
                "the adapter makes the head differ from the embedding, but llama.cpp's "
                f"{self.architecture} has one matrix for both. Train it with "
                "ensure_weight_tying=True, or leave embed_tokens and lm_head out of it"
            )
        raise self.refusal("tie_word_embeddings", "cannot load a head apart from the embedding")

    def cap_context(self, limit: int, reason: str) -> None:
        """Declare no more context than that for which the file is exact."""
        key = f"{self.architecture}.context_length"
        declared = plain(self.keys[key])
        self.set_key("context_length", min(limit, declared))
        self.inexpressible.add("max_position_embeddings")
        self.notes.append(
            f"context capped to {limit:,} tokens: llama.cpp {reason}. To allow more, with logits "
            f"that then differ from the source's, pass --set {key}=N to convert or edit"
        )

    def assemble(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        """The GGUF tensors. Each source tensor must be used, and have its expected shape."""
        task = self.config.task
        pool = Pool({**source, **task.tensors} if task else source)
        gathered = {rule.target: rule.gather(pool) for rule in self.rules}
        problems = []
        if pool.missing:
            problems.append(f"missing tensors: {listing(dict.fromkeys(pool.missing))}")
        if unexpected := [name for name in pool.unused if name not in self.ignored]:
            problems.append(f"unexpected tensors: {listing(unexpected)}")
        if problems:
            raise GGToolsError(f"the weights do not match config.json; {'; '.join(problems)}")
        return self.constants | {name: tensor for name, tensor in gathered.items() if tensor}
