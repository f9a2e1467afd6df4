"""Walks two models side by side: compares their settings, and pairs up their weights."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from ggtools.checks.findings import Finding, runtime_limit
from ggtools.model.attention import Attention
from ggtools.model.network import DYNAMIC_ROPE, NO_WINDOW, Inputs, Network
from ggtools.model.parts import Chain, Norm, Part
from ggtools.model.run import Weight
from ggtools.tensors import scaled

_Network = TypeVar("_Network", bound=Network[Inputs, Part])

_TOLERANCE = 2e-5  # Keys are float32, and converters compute some of them in float32.
_HINTS = {
    "rope_base": "RoPE base (rope_theta, rope.freq_base)",
    "rope_scaling": "RoPE scaling (rope_scaling, rope.scaling.*)",
    "causal": "causal attention (attention.causal)",
    "norm_epsilon": "norm epsilon",
}


@dataclass(frozen=True)
class Pair:
    """Weights that play the same role. The file's rows are put in the source's order."""

    source: Weight
    file: Weight
    layer: int | None


def _describe(value: object) -> str:
    if isinstance(value, Weight):
        return value.name
    if isinstance(value, tuple) and value and not isinstance(value[0], Part):
        return f"a divisor of {value[0]:.6g} to {value[-1]:.6g} on {2 * len(value)} dimensions"
    if value is None or value == ():
        return "absent"
    if isinstance(value, Chain):
        return f"a chain of {len(value.steps)} steps"
    if dataclasses.is_dataclass(value):
        return type(value).__name__
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _with_scale_in_norm(source: Attention, file: Attention) -> Attention:
    """A file may hold a part of the attention's scale in the weight of its queries' norm."""
    own = source.query_norm
    theirs = file.query_norm
    if not (own and own.weight and theirs and theirs.weight and file.attention_scale):
        return source
    if _same_setting(source.attention_scale, file.attention_scale):
        return source
    folded = scaled(own.weight.tensor, source.attention_scale / file.attention_scale)
    if not _same_setting(folded.array(), theirs.weight.tensor.array()):
        return source
    norm = dataclasses.replace(own, weight=Weight(own.weight.name, folded))
    return dataclasses.replace(source, query_norm=norm, attention_scale=file.attention_scale)


def _same_setting(first: Any, second: Any) -> bool:
    if (
        first is None
        or second is None
        or isinstance(first, str)
        or np.shape(first) != np.shape(second)
    ):
        return bool(first == second)
    return bool(np.allclose(first, second, rtol=_TOLERANCE, atol=0))


class Walk:
    """Compares two trees of parts. `pairs` are the weights that play the same role."""

    def __init__(self) -> None:
        self.pairs: list[Pair] = []
        self._findings: dict[str, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    def _report(self, finding: Finding) -> None:
        self._findings.setdefault(finding.message, finding)  # Once, at its first layer.

    def _walk(self, name: str, source: Any, file: Any, layer: int | None) -> None:
        alike = type(source) is type(file)
        if alike and isinstance(source, Weight):
            if source.tensor.shape == file.tensor.shape:
                self.pairs.append(Pair(source, file, layer))
            else:
                shapes = (
                    f"{list(file.tensor.shape)}, but {source.name} has {list(source.tensor.shape)}"
                )
                self._report(Finding(f"{file.name} has shape {shapes}", layer))
        elif alike and isinstance(source, Chain) and len(source.steps) == len(file.steps):
            for steps in zip(source.steps, file.steps, strict=True):
                self._walk(name, *steps, layer)
        elif alike and dataclasses.is_dataclass(source) and not isinstance(source, Chain):
            self._walk_fields(source, file, layer)
        elif name == "activation" and (source, file) == ("gelu", "gelu_tanh"):
            limit = "llama.cpp computes GELU in its tanh form; the figures include that"
            self._report(runtime_limit(limit))
        elif any(map(dataclasses.is_dataclass, (source, file))) or not _same_setting(source, file):
            label = _HINTS.get(name, name.replace("_", " "))
            sides = f"{_describe(source)} in the source but {_describe(file)} in the file"
            self._report(Finding(f"{label} is {sides}", layer))

    def _walk_fields(self, source: Any, file: Any, layer: int | None) -> None:
        if isinstance(source, Part):
            file = file.in_convention_of(source)
        for field in dataclasses.fields(source):
            if field.compare:
                self._walk(
                    field.name, getattr(source, field.name), getattr(file, field.name), layer
                )


class Comparison(Walk, Generic[_Network]):
    """`exact_context` is how far the two agree."""

    def __init__(self, source: _Network, file: _Network) -> None:
        super().__init__()
        self.source = source
        self.file = file
        self.exact_context = min(source.context_length, file.context_length)
        self._windows: set[int] = set()
        if len(source.layers) != len(file.layers):
            self._report(
                Finding(
                    f"the source has {len(source.layers)} layers but the file has "
                    f"{len(file.layers)}"
                )
            )
        for index, layers in enumerate(zip(source.layers, file.layers, strict=False)):
            self._walk("layer", *layers, index)
        self._walk("inputs", source.inputs, file.inputs, None)
        self._walk("head", source.head, file.head, None)
        self._compare_context()
        for departure in sorted(file.departures - source.departures):
            self._report(Finding(departure))

    def _compare_context(self) -> None:
        ours = self.source.context_length
        theirs = self.file.context_length
        if theirs != ours and theirs not in self._windows:
            self._report(
                Finding(f"context length is {ours} in the source but {theirs} in the file")
            )
        if DYNAMIC_ROPE in self.source.caveats:
            self._report(
                runtime_limit(f"llama.cpp has no dynamic RoPE, which acts beyond {ours:,} tokens")
            )

    def _settle_window(self, source: Attention, file: Attention) -> Attention:
        """A window is no fault where it never takes effect, or where llama.cpp has none."""
        windows = {each.sliding_window or self.source.context_length for each in (source, file)}
        if min(windows) < self.source.context_length:
            if (
                NO_WINDOW not in self.file.caveats
                or file.sliding_window
                or not source.sliding_window
            ):
                return source
            window = source.sliding_window
            self._windows.add(window)
            self.exact_context = min(self.exact_context, window)
            limit = f"llama.cpp ignores this model's sliding window: exact up to {window:,} tokens"
            self._report(runtime_limit(limit))
        return dataclasses.replace(source, sliding_window=file.sliding_window)

    def _settle_yarn(self, source: Attention) -> Attention:
        if not (source.rope and source.rope.rounded_scaling):
            return source
        self._report(runtime_limit("llama.cpp rounds YaRN's range, so logits differ slightly"))
        return dataclasses.replace(
            source, rope=dataclasses.replace(source.rope, rope_scaling=source.rope.rounded_scaling)
        )

    def _settle_epsilon(self, source: Norm) -> Norm:
        if source.runtime_epsilon is None:
            return source
        own = f"{source.runtime_epsilon:g} in norms where the source has {source.norm_epsilon:g}"
        self._report(runtime_limit(f"llama.cpp uses an epsilon of {own}"))
        return dataclasses.replace(source, norm_epsilon=source.runtime_epsilon)

    def _walk_fields(self, source: Any, file: Any, layer: int | None) -> None:
        if isinstance(source, Norm):
            source = self._settle_epsilon(source)
        if isinstance(source, Attention):
            source = self._settle_yarn(self._settle_window(source, file))
            source = _with_scale_in_norm(source, file)
        super()._walk_fields(source, file, layer)
