"""A mixture of experts, and its routers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ggtools.model.parts import FeedForward, Linear, Part, sigmoid, softmax
from ggtools.model.run import Route, Run, Weight
from ggtools.quant.codec import Floats

_ROUTED_AT_ONCE = 1024
_GATINGS = {"softmax": softmax, "sigmoid": sigmoid}


def _best(scores: Floats, count: int) -> np.ndarray:
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


@dataclass(frozen=True)
class Experts(Part):
    """Each token goes to its best experts. `stack` holds them along its weights' first axis."""

    router: Part
    stack: FeedForward
    experts_used: int
    renormalize: bool = True
    input_step: Part | None = None
    """Applies to what the experts see, not to what the router sees."""
    scales: Weight | None = None
    gating: str = "softmax"
    selection_bias: Weight | None = None
    """Counts in choosing the experts, but not in their shares."""
    expert_group_count: int = 1
    expert_groups_used: int = 1
    expert_weights_scale: float = 1.0

    def expert(self, index: int) -> FeedForward:
        def pick(linear: Linear) -> Linear:
            return linear.mapped(lambda weight: weight.of_expert(index))

        stack = self.stack
        return FeedForward(
            stack.gate and pick(stack.gate), pick(stack.up), pick(stack.down), stack.activation
        )

    def _chosen(self, chances: Floats) -> np.ndarray:
        scores = chances + self.selection_bias.tensor.array() if self.selection_bias else chances
        if self.expert_groups_used < self.expert_group_count:
            groups = scores.reshape(len(scores), self.expert_group_count, -1)
            merits = np.sort(groups)[..., -2:].sum(axis=-1)  # A group is as good as its two best.
            penalties = np.full_like(merits, -np.inf)
            np.put_along_axis(penalties, _best(merits, self.expert_groups_used), 0, axis=1)
            scores = (groups + penalties[..., None]).reshape(scores.shape)
        return _best(scores, self.experts_used)

    def route(self, rows: Floats, run: Run) -> Iterator[tuple[int, np.ndarray, Floats]]:
        """Each expert that is used, the rows that go to it, and its share in each."""
        chances = _GATINGS[self.gating](self.router(rows, run))
        chosen = self._chosen(chances)
        shares = np.take_along_axis(chances, chosen, axis=1)
        if self.renormalize:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        shares *= self.expert_weights_scale
        if self.scales:
            shares *= self.scales.tensor.array()[chosen]
        for index in np.unique(chosen):
            tokens, slots = np.nonzero(chosen == index)
            yield int(index), tokens, shares[tokens, slots, None]

    def _groups(self, rows: Floats, run: Run) -> Iterator[dict[Route, Floats]]:
        """Experts with few tokens are computed together: each alone is too little work to share."""
        group: dict[Route, Floats] = {}
        count = 0
        for expert, tokens, shares in self.route(rows, run):
            group[Route(expert, tokens, slice(count, count + len(tokens)))] = shares
            count += len(tokens)
            if count >= _ROUTED_AT_ONCE:
                yield group
                group = {}
                count = 0
        if group:
            yield group

    def __call__(self, x: Floats, run: Run) -> Floats:
        rows = x.reshape(-1, x.shape[-1])
        seen = self.input_step(rows, run) if self.input_step else rows
        out = np.zeros_like(seen)
        for group in self._groups(rows, run):
            routes = list(group)
            stack = self.stack
            inputs = seen[np.concatenate([route.tokens for route in routes])]
            gate = stack.gate.by_expert(inputs, routes, run) if stack.gate else None
            hidden = stack.combine(gate, stack.up.by_expert(inputs, routes, run))
            outputs = stack.down.by_expert(hidden, routes, run)
            for route, shares in group.items():
                out[route.tokens] += outputs[route.rows] * shares
        return out.reshape(*x.shape[:-1], -1)
