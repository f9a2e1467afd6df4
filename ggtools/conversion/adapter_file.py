"""Presents an adapter as a LoRA GGUF, without reading its base's weights.

The family's rules make views of the merged weights, as for any conversion. Each view is then
followed back to its update, and what it does to rows is done to B, and to columns, to A.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from ggtools.errors import GGToolsError, listing
from ggtools.families.common.convert import blueprint_of
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.source import lora
from ggtools.source.adapters import file
from ggtools.source.adapters.low_rank import Merged, Update
from ggtools.source.loading import HEAD, Source
from ggtools.tensors import (
    ColumnSelection,
    RowSelection,
    Scaled,
    Stacked,
    Tensor,
    Transposed,
    Window,
    Zeros,
    scaled,
    select_rows,
    transposed,
)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "chat_template.jinja")


def _inexpressible(what: str) -> GGToolsError:
    return GGToolsError(
        f"an adapter file cannot hold {what}. Leave out --adapter, to merge it into its base"
    )


def _merged_in(tensor: Tensor) -> Merged | None:
    inner = tensor.base if isinstance(tensor, Transposed) else tensor
    return inner if isinstance(inner, Merged) else None


def _only_updates(source: Source) -> dict[str, Tensor]:
    """The base's weights with their updates. Any other change is refused."""
    base = source.base_tensors
    embedding = source.config.embedding_name
    is_tied = HEAD not in base
    if is_tied and (HEAD in source.tensors or _merged_in(source.tensors[embedding])):
        raise _inexpressible("a change to the embedding or the head of a model that ties them")
    tensors = dict(base)
    for name, tensor in source.tensors.items():
        before = tensor
        if merged := _merged_in(tensor):
            if merged.update.lengths:
                raise _inexpressible("DoRA's magnitudes")
            before = transposed(merged.base) if merged is not tensor else merged.base
            tensors[name] = tensor
        if before.shape != base[name].shape:
            raise _inexpressible(f"added tokens, which resize {name}")
        if lora.differs(before, base[name]):
            raise _inexpressible(f"{name}, which was trained whole or in part, not by LoRA")
    return tensors


class _Tracer:
    """Finds the update in a view of weights, and remembers which weights it has reached."""

    def __init__(self) -> None:
        self.reached: set[Merged] = set()

    def update_of(self, view: Tensor) -> Update | None:
        if isinstance(view, Merged):
            self.reached.add(view)
            return view.update
        if isinstance(view, Stacked):
            return self._of_stack(view)
        if isinstance(view, Window) and view.rows == view.base.rows == 1:  # A row as a vector.
            return self.update_of(view.base)
        if not isinstance(view, Transposed | RowSelection | ColumnSelection | Scaled):
            return None
        if (inner := self.update_of(view.base)) is None:
            return None
        if isinstance(view, Transposed):
            return Update(transposed(inner.right), transposed(inner.left), inner.scale)
        if isinstance(view, Scaled):
            return replace(inner, left=Scaled(inner.left, view.factors))
        if isinstance(view, RowSelection):
            return replace(inner, left=select_rows(inner.left, view.period, view.order.tolist()))
        return replace(inner, right=ColumnSelection(inner.right, view.items))

    def _of_stack(self, view: Stacked) -> Update | None:
        found = [self.update_of(part) for part in view.parts]
        if (some := next(filter(None, found), None)) is None:
            return None
        untouched = Update(Zeros(some.left.shape), Zeros(some.right.shape), some.scale)
        updates = [update or untouched for update in found]
        if any(update.rank != some.rank for update in updates):
            raise _inexpressible("experts of different ranks in one layer")
        scale = some.scale or 1.0
        lefts = [scaled(update.left, update.scale / scale) for update in updates]
        rights = [update.right for update in updates]
        left = Stacked(lefts, (len(updates), *some.left.shape))
        return Update(left, Stacked(rights, (len(updates), *some.right.shape)), scale)


def _updates(source: Source) -> tuple[str, dict[str, Update]]:
    """The architecture, and the updates by GGUF's names."""
    tensors = _only_updates(source)
    blueprint = blueprint_of(source.config, HEAD in tensors)
    tracer = _Tracer()
    traced = {name: tracer.update_of(view) for name, view in blueprint.assemble(tensors).items()}
    updates = {name: update for name, update in traced.items() if update}
    if apart := [name for name in updates if file.is_scaled_apart(name, traced)]:
        raise _inexpressible(
            f"a change to {listing(apart, 1)}, which versions of llama.cpp scale differently"
        )
    lost = [name for name in updates if not file.is_adaptable(name, traced)]
    for name, tensor in tensors.items():
        merged = _merged_in(tensor)
        if merged and merged not in tracer.reached and name not in blueprint.ignored:
            lost.append(name)
    if lost:
        raise _inexpressible(f"a change to {listing(lost)}, where llama.cpp applies no adapter")
    return blueprint.architecture, updates


def _factors(name: str, update: Update, alpha: float) -> dict[str, Tensor]:
    """llama.cpp scales by alpha / rank. Whatever else the scale holds is folded into B."""
    is_table = name == file.EMBEDDING
    a = update.left if is_table else update.right
    b = transposed(update.right) if is_table else update.left
    return {f"{name}.lora_a": a, f"{name}.lora_b": scaled(b, update.scale * update.rank / alpha)}


def translate_adapter(source: Source) -> Checkpoint:
    adapter = source.adapter
    if adapter is None:
        raise GGToolsError(f"--adapter needs an adapter, but {source.folder} is a whole model")
    if source.config.task:
        raise GGToolsError(
            "adapter files are written only for language models. Leave out --adapter, to merge "
            "an embedder's or a reranker's adapter into its base"
        )
    if parts := lora.other_parts_trained(adapter, source.config):
        raise _inexpressible(f"a change to {listing(parts)}")
    architecture, updates = _updates(source)
    if all(update.is_zero for update in updates.values()):
        raise lora.changes_nothing(adapter, is_empty=not updates)
    alphas = Counter(each.scale * each.rank for each in updates.values() if each.scale)
    alpha = float(np.float32(alphas.most_common(1)[0][0]))
    metadata: Metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "general.name": adapter.title,
        "adapter.type": "lora",
        file.ALPHA_KEY: np.float32(alpha),
    }
    tensors: dict[str, Tensor] = {}
    for name, update in updates.items():
        tensors |= _factors(name, update, alpha)
    notes = list(source.notes)
    if any(name in adapter for name in _TOKENIZER_FILES):
        notes.append("an adapter file holds no tokenizer or chat template; the base's are used")
    return Checkpoint(adapter.name, "gguf", metadata, tensors, notes=tuple(notes))
