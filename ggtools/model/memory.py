"""What llama.cpp allocates beside the weights to run one sequence, with its default settings."""

import dataclasses
from collections.abc import Iterator
from typing import TypeVar

from ggtools.dtypes import DTYPES, DType
from ggtools.errors import GGToolsError
from ggtools.model.attention import Attention
from ggtools.model.convolution import ShortConvolution
from ggtools.model.delta_net import DeltaNet
from ggtools.model.experts import Experts
from ggtools.model.mamba import Mamba2
from ggtools.model.network import Inputs, LayerInputs, Model, Network
from ggtools.model.parts import FeedForward, Part
from ggtools.tensors import Tensor

T = TypeVar("T")

# kv_cache_types in common/arg.cpp.
_CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_BATCH = 512  # n_ubatch: the tokens that go through the model at once.
_CELL_STEP = 256  # A cache's length is a multiple of this (src/llama-kv-cache-iswa.cpp).
_FLOAT_BYTES = 4
_HALF_BYTES = 2
_LIVE_STREAMS = (
    8  # Vectors of the model's width that are held at once. llama.cpp's logs show 5 or 6.
)
_SMALL_BUFFERS = 2 << 20  # Inputs, outputs and alignment.


def find_cache_type(name: str) -> DType:
    if name.strip().lower() not in _CACHE_TYPES:
        raise GGToolsError(f"unknown cache type {name!r}; choose from {', '.join(_CACHE_TYPES)}")
    return DTYPES[name.strip().upper()]


def parts_of(kind: type[T], tree: object) -> Iterator[T]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple):
        for item in tree:
            yield from parts_of(kind, item)
    elif dataclasses.is_dataclass(tree):
        yield from parts_of(kind, tuple(vars(tree).values()))


def _cells(tokens: int, window: int | None) -> int:
    """A window's cache also holds the batch that is on its way in."""
    needed = min(tokens, window + _BATCH) if window else tokens
    return needed + -needed % _CELL_STEP


def _state_values(layers: tuple[Part, ...]) -> int:
    """n_embd_r and n_embd_s in src/llama-hparams.cpp: a convolution's past, and the matrices."""
    nets = list(parts_of(DeltaNet, layers))
    mambas = list(parts_of(Mamba2, layers))
    kernels = [each.convolution.tensor for each in nets]
    kernels += [each.convolution.tensor for each in mambas]
    kernels += [each.convolution.tensor for each in parts_of(ShortConvolution, layers)]
    return (
        sum(kernel.rows * (kernel.columns - 1) for kernel in kernels)
        + sum(each.value_head_count * each.head_size**2 for each in nets)
        + sum(each.state_size * each.output.weight.tensor.columns for each in mambas)
    )


def _widest_step(layers: tuple[Part, ...]) -> int:
    """The most values for each token that one part holds at once: a few of its widest vectors."""
    widths = [3 * each.head_count * each.head_size for each in parts_of(Attention, layers)]
    widths += [3 * each.down.weight.tensor.columns for each in parts_of(FeedForward, layers)]
    widths += [5 * each.mixed.weight.tensor.rows for each in parts_of(DeltaNet, layers)]
    widths += [5 * each.projection.weight.tensor.rows for each in parts_of(Mamba2, layers)]
    for experts in parts_of(Experts, layers):
        outputs, inputs = experts.stack.down.weight.tensor.shape[-2:]
        widths.append(experts.experts_used * (3 * inputs + 2 * outputs))
    return max(widths, default=0)


class Memory:
    def __init__(
        self, network: Network[Inputs, Part], embedding: Tensor, cache_type: DType
    ) -> None:
        attention = list(parts_of(Attention, network.layers))
        self.is_encoder = not isinstance(network, Model) and not any(e.causal for e in attention)
        self.cached = [] if self.is_encoder else [each for each in attention if each.cached_values]
        self.cache_type = cache_type
        for layer in self.cached:
            if layer.head_size % cache_type.block:
                raise GGToolsError(
                    f"llama.cpp cannot keep this model's cache as {cache_type.name.lower()}: "
                    f"blocks of {cache_type.block} do not divide its heads of {layer.head_size}"
                )
        self.state_bytes = _FLOAT_BYTES * _state_values(network.layers)
        logits = 0 if self.is_encoder else embedding.rows
        extra = sum(each.table.tensor.columns for each in parts_of(LayerInputs, network.inputs))
        held = _LIVE_STREAMS * embedding.columns + 3 * extra
        self._values_per_token = max(logits, _widest_step(network.layers)) + held

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(self.cache_type.nbytes(layer.cached_values) for layer in self.cached)

    def cache_bytes(self, tokens: int) -> int:
        return sum(
            self.cache_type.nbytes(layer.cached_values) * _cells(tokens, layer.sliding_window)
            for layer in self.cached
        )

    def buffer_bytes(self, tokens: int) -> int:
        """An allowance for its compute buffer with flash attention: a bit more than it logs."""
        batch = max(tokens, _BATCH) if self.is_encoder else _BATCH  # An encoder takes a text whole.
        windows = {None, *(layer.sliding_window for layer in self.cached)}
        masks = _HALF_BYTES * batch * sum(_cells(tokens, window) for window in windows)
        total = _FLOAT_BYTES * batch * self._values_per_token + masks + _SMALL_BUFFERS
        if self.cache_type.name == "F16":
            return total
        # CUDA attends over a 16-bit copy of a layer's cache (ggml/src/ggml-cuda/fattn.cu).
        copies = (each.cached_values * _cells(tokens, each.sliding_window) for each in self.cached)
        return total + _HALF_BYTES * max(copies, default=0)
