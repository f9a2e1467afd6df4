"""A family's description, and the blueprint that it draws for one configuration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggtools.arch.rules import SAME, Pool, Rule, Transform
from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Metadata, Value
from ggtools.formats.header import Header
from ggtools.source.config import Config
from ggtools.tensors import Shape, Tensor


@dataclass
class Blueprint:
    """Everything that a GGUF file of one model holds, worked out from config.json alone."""

    config: Config
    architecture: str
    has_head: bool
    """Whether the source has an output matrix apart from its embedding."""
    keys: Metadata = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    constants: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that come from the settings."""
    idle: set[str] = field(default_factory=set)
    """Names, in either format, of tensors that nothing reads but released checkpoints hold."""
    notes: list[str] = field(default_factory=list)
    inexpressible: set[str] = field(default_factory=set)
    """Keys of config.json that no GGUF key carries. Export gets them back from our own key."""

    def set(self, key: str, value: int | float | str | Sequence[int] | Sequence[bool]) -> None:
        """Add a key under the architecture's prefix, in the type that llama.cpp demands."""
        typed: Value
        if isinstance(value, str):
            typed = value
        elif isinstance(value, int | float):
            typed = np.uint32(value) if isinstance(value, int) else np.float32(value)
        else:
            typed = np.array(value, bool if isinstance(value[0], bool) else np.int32)
        self.keys[f"{self.architecture}.{key}"] = typed

    def add(self, source: str, target: str, shape: Shape, transform: Transform = SAME) -> None:
        self.rules.append(Rule(source, target, shape, transform))

    def refusal(self, key: str, needed: str) -> GGToolsError:
        return self.config.error(key, f"but llama.cpp's {self.architecture} {needed}")

    def forbid(self, *keys: str) -> None:
        """Refuse features that the runtime lacks, if they are switched on."""
        for key in keys:
            if self.config.values.get(key):
                raise self.refusal(key, "has no such feature")

    def cap_context(self, limit: int, reason: str, *keys: str) -> None:
        """Declare no more context than that for which the file is exact."""
        key = f"{self.architecture}.context_length"
        self.inexpressible.update(keys)
        if limit <= self.config.context:
            self.keys[key] = np.uint32(min(limit, int(self.keys[key])))  # type: ignore[arg-type]
            self.inexpressible.add("max_position_embeddings")
            self.notes.append(f"context capped to {limit:,} tokens: llama.cpp {reason}")

    def assemble(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        """The GGUF tensors. Each source tensor must be used, and have its expected shape."""
        pool = Pool(source)
        gathered = {rule.target: rule.gather(pool) for rule in self.rules}
        unexpected = [name for name in pool.unused if name not in self.idle]
        problems = [
            f"{label} tensors: {listing(dict.fromkeys(names))}"
            for label, names in (("missing", pool.missing), ("unexpected", unexpected))
            if names
        ]
        if problems:
            raise GGToolsError(f"the weights do not match config.json; {'; '.join(problems)}")
        return self.constants | {name: tensor for name, tensor in gathered.items() if tensor}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    draw: Callable[[Blueprint], None]
    """Adds the family's keys and rules to a blueprint, or refuses its settings."""
    restore: Callable[[Header], dict[str, Any]]
    """The way back: config.json's values from a GGUF file's keys."""
    claims: Callable[[Header], bool] = lambda _: True
    """Whether a file of this architecture is of this family, where several share one."""

    def blueprint(self, config: Config, has_head: bool) -> Blueprint:
        blueprint = Blueprint(config, self.architecture, has_head)
        self.draw(blueprint)
        return blueprint
