"""PEFT's adapters of fused experts: ParamWrapper in peft/tuners/lora/layer.py."""

import re
from collections.abc import Mapping

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.quant.codec import Rows
from ggtools.source.adapters.experts import Experts
from ggtools.source.adapters.low_rank import Update
from ggtools.source.adapters.peft_settings import rank_of, scale_of, targets_parameter
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor, transposed
from ggtools.transposing import Columns

_VERSION = re.compile(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(\.dev)?")


class _Dealt(Tensor):
    """A matrix's columns, dealt out to the experts in turn."""

    def __init__(self, base: Tensor, count: int) -> None:
        super().__init__((count, base.rows, base.columns // count), base.dtype)
        self.base = base

    def read(self, start: int, stop: int) -> Rows:
        count, height, rank = self.shape
        expert, row = np.divmod(np.arange(start, stop), height)
        items = Columns(self.base).rows().reshape(rank, count, height)
        return np.ascontiguousarray(items[:, expert, row].T).view(np.uint8)


def _b_has_the_outputs(settings: Settings, is_transposed: bool) -> bool:
    """For square experts, whose shapes do not tell. PEFT changed this in 0.19.0 and 0.19.1."""
    found = _VERSION.match(settings.word("peft_version", "0.17.0"))  # Recorded since 0.18.
    version = tuple(map(int, found.groups()[:3])) if found else ()
    if not found or (found[4] and (0, 18, 1) <= version <= (0, 19, 1)):
        raise settings.error("peft_version", "which does not tell how the experts were adapted")
    if version < (0, 19, 0):
        return is_transposed
    return version > (0, 19, 0)


def _update(experts: Experts, key: str, parts: Mapping[str, Tensor], settings: Settings) -> Update:
    count, outputs, inputs = experts.shapes[key.rpartition(".")[2]]
    if parts.keys() != {"lora_A", "lora_B"}:
        raise GGToolsError(f"the adapter's tensors for {key} are incomplete")
    a = parts["lora_A"]
    b = parts["lora_B"]
    rank = rank_of(settings, key)
    ranks = rank * count
    is_upright = (a.shape, b.shape) == ((ranks, inputs), (outputs, ranks))
    is_turned = (a.shape, b.shape) == ((ranks, outputs), (inputs, ranks))
    if not (is_upright or is_turned) or rank != int(rank) or not a.count:
        raise GGToolsError(
            f"the adapter's {key} has shapes {list(a.shape)} and {list(b.shape)}, which do not "
            f"fit rank {rank:g} and {count} experts of {[outputs, inputs]}. Is this its base model?"
        )
    if is_upright and is_turned:
        is_upright = _b_has_the_outputs(settings, experts.is_transposed)
    a = a.window(0, (count, int(rank), a.columns))
    b = _Dealt(b, count)
    scale = scale_of(settings, key, rank)
    return Update(b, a, scale) if is_upright else Update(transposed(a), transposed(b), scale)


def updates_of_experts(
    experts: Experts, module: str, wrappers: Mapping[int, Mapping[str, Tensor]], settings: Settings
) -> dict[str, Update]:
    """`wrappers` has each one's tensors, by its depth. They do not name their parameters.

    PEFT wraps the module once for each parameter, in the module's order, so the first is deepest.
    """
    roles = [role for role in experts.roles if targets_parameter(settings, f"{module}.{role}")]
    if sorted(wrappers) != list(range(len(roles))):
        raise settings.error(
            "target_parameters",
            f"which does not account for the adapter's tensors for {module}. Only the experts' "
            f"{' and '.join(experts.roles)} can be merged",
        )
    updates: dict[str, Update] = {}
    for depth, role in enumerate(reversed(roles)):
        update = _update(experts, f"{module}.{role}", wrappers[depth], settings)
        updates |= experts.place(role, update)
    return updates
