"""The parts of an image encoder. Activations are a grid of patches: (rows, columns, width)."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import numpy as np

from ggtools.model.parts import ACTIVATIONS, Chain, Linear, Part, sigmoid, softmax
from ggtools.model.run import Run, Weight
from ggtools.quant.codec import Floats, Rows
from ggtools.tensors import Tensor, select_rows


class Flattened(Tensor):
    """A convolution's kernel as a matrix, in the type in which it is stored."""

    def __init__(self, base: Tensor) -> None:
        super().__init__((base.shape[0], base.count // base.shape[0]), base.dtype, base.origin)
        self.base = base

    def read(self, start: int, stop: int) -> Rows:
        height = self.base.rows // self.rows
        return self.base.read(start * height, stop * height).reshape(stop - start, -1)


def _squares(x: Floats, side: int) -> Floats:
    """(rows, columns, side, side, width)"""
    rows, columns, width = x.shape
    return x.reshape(rows // side, side, columns // side, side, width).swapaxes(1, 2)


@dataclass(frozen=True)
class Pixels(Part):
    """From colours between 0 and 1."""

    image_mean: list[float]
    image_std: list[float]

    def __call__(self, x: Floats, run: Run) -> Floats:
        return np.asarray((x - self.image_mean) / self.image_std, np.float32)

    def centered(self) -> "Pixels":
        """Followed by 2x - 1."""
        mean = np.add(self.image_mean, np.divide(self.image_std, 2))
        return Pixels(mean.tolist(), np.divide(self.image_std, 2).tolist())


@dataclass(frozen=True)
class Merge(Part):
    """Joins each square of pixels or patches into one vector."""

    merge_size: int
    channels_first: bool = False

    def __call__(self, x: Floats, run: Run) -> Floats:
        squares = _squares(x, self.merge_size)
        if self.channels_first:
            squares = np.moveaxis(squares, -1, 2)
        return squares.reshape(*squares.shape[:2], -1)


@dataclass(frozen=True)
class Average(Part):
    pooling_size: int

    def __call__(self, x: Floats, run: Run) -> Floats:
        return np.asarray(_squares(x, self.pooling_size).mean(axis=(2, 3)))


Stretch: TypeAlias = Literal["ends aligned", "antialiased"]


def _interpolation(count: int, side: int, stretch: Stretch) -> Floats:
    """Linear, from `side` points to `count`, as PyTorch's `interpolate` has it."""
    if stretch == "ends aligned":
        centers = np.linspace(0, side - 1, count)
        reach = 1.0
    else:
        centers = (np.arange(count) + 0.5) * side / count - 0.5
        reach = max(side / count, 1)
    weights = np.maximum(1 - abs(centers[:, None] - np.arange(side)) / reach, 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@dataclass(frozen=True)
class GridPositions(Part):
    """Adds a square table. Without a `stretch`, a smaller image takes its top left corner."""

    table: Weight
    stretch: Stretch | None = None

    def __call__(self, x: Floats, run: Run) -> Floats:
        rows, columns, width = x.shape
        side = math.isqrt(self.table.tensor.rows)
        table = self.table.tensor.values().reshape(side, side, width)
        if not self.stretch:
            return x + table[:rows, :columns]
        table = np.tensordot(_interpolation(rows, side, self.stretch), table, 1)
        return np.asarray(x + _interpolation(columns, side, self.stretch) @ table)


@dataclass(frozen=True)
class AxisPositions(Part):
    """Adds one vector for a patch's column and one for its row."""

    by_column: Weight
    by_row: Weight

    def __call__(self, x: Floats, run: Run) -> Floats:
        rows, columns, _ = x.shape
        down = self.by_row.tensor.values(0, rows)
        return x + self.by_column.tensor.values(0, columns) + down[:, None]


@dataclass(frozen=True)
class Clipped(Part):
    body: Linear
    input_range: list[float]
    output_range: list[float]

    def __call__(self, x: Floats, run: Run) -> Floats:
        out = self.body(x.clip(self.input_range[0], self.input_range[1]), run)
        return out.clip(self.output_range[0], self.output_range[1])


@dataclass(frozen=True)
class Perceptron(Part):
    """A feed-forward layer whose projections may be clipped."""

    gate: Part | None
    up: Part
    down: Part
    activation: str

    def _activated(self, x: Floats) -> Floats:
        if self.activation == "quick_gelu":
            return x * sigmoid(1.702 * x)
        return ACTIVATIONS[self.activation](x)

    def __call__(self, x: Floats, run: Run) -> Floats:
        up = self.up(x, run)
        hidden = self._activated(self.gate(x, run)) * up if self.gate else self._activated(up)
        return self.down(hidden, run)


@dataclass(frozen=True)
class Standardize(Part):
    bias: Weight
    scale: Weight

    def __call__(self, x: Floats, run: Run) -> Floats:
        return (x - self.bias.tensor.array()) * self.scale.tensor.array()


@dataclass(frozen=True)
class RowBreaks(Part):
    """Puts a token's embedding between rows. The result is one row."""

    embedding: Weight

    def __call__(self, x: Floats, run: Run) -> Floats:
        rows, _, width = x.shape
        breaks = np.broadcast_to(self.embedding.tensor.values(), (rows, 1, width))
        return np.concatenate([x, breaks], axis=1).reshape(1, -1, width)[:, :-1]


@dataclass(frozen=True)
class GridRope:
    """Half of a head's pairs turn with a patch's row, and half with its column."""

    rope_base: float
    pairing: Literal["adjacent", "across the head", "within each half"]
    columns_first: bool = False
    staggered: bool = False
    """Whether the second axis takes the frequencies between those of the first."""

    def _angles(self, rows: int, columns: int, size: int) -> Floats:
        row, column = np.indices((rows, columns))[..., None]
        first, second = (column, row) if self.columns_first else (row, column)
        frequencies = self.rope_base ** -(np.arange(0, size, 4) / size)
        stagger = self.rope_base ** (-2 / size) if self.staggered else 1
        angles = np.concatenate([first * frequencies, second * frequencies * stagger], axis=-1)
        return np.asarray(angles[:, :, None], np.float32)

    def _pairs(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        distances = {"adjacent": 1, "across the head": size // 2, "within each half": size // 4}
        distance = distances[self.pairing]
        firsts = np.flatnonzero(np.arange(size) // distance % 2 == 0)
        return firsts, firsts + distance

    def __call__(self, heads: Floats) -> Floats:
        rows, columns, _, size = heads.shape
        angles = self._angles(rows, columns, size)
        firsts, seconds = self._pairs(size)
        out = np.empty_like(heads)
        out[..., firsts] = heads[..., firsts] * np.cos(angles) - heads[..., seconds] * np.sin(
            angles
        )
        out[..., seconds] = heads[..., firsts] * np.sin(angles) + heads[..., seconds] * np.cos(
            angles
        )
        return out


@dataclass(frozen=True)
class PatchAttention(Part):
    """Each patch sees all others, or those in its square of `window` patches a side."""

    query: Part
    key: Part
    value: Part
    output: Part
    head_size: int
    attention_scale: float
    rope: GridRope | None = None
    window: int | None = None

    def _mask(self, rows: int, columns: int) -> Floats:
        row, column = np.indices((rows, columns)).reshape(2, -1) // (self.window or rows * columns)
        together = (row[:, None] == row) & (column[:, None] == column)
        return np.where(together, 0, -np.inf).astype(np.float32)

    def __call__(self, x: Floats, run: Run) -> Floats:
        rows, columns, _ = x.shape
        query, key, value = (
            each(x, run).reshape(rows, columns, -1, self.head_size)
            for each in (self.query, self.key, self.value)
        )
        if self.rope:
            query = self.rope(query)
            key = self.rope(key)
        grouped = rows * columns, key.shape[2], -1, self.head_size
        query, key, value = (
            np.moveaxis(each.reshape(grouped), 0, 2) for each in (query, key, value)
        )
        scores = query @ key.swapaxes(2, 3) * self.attention_scale + self._mask(rows, columns)
        mixed = np.moveaxis(softmax(scores) @ value, 2, 0)
        return self.output(mixed.reshape(rows, columns, -1), run)

    def in_convention_of(self, other: Self) -> Self:
        if not (self.rope and other.rope and self.head_size == other.head_size):
            return self
        if (self.rope.pairing, other.rope.pairing) != ("adjacent", "across the head"):
            return self
        size = self.head_size
        order = [*range(0, size, 2), *range(1, size, 2)]

        def unpaired(part: Part) -> Part:
            if not isinstance(part, Linear):
                return part
            return part.mapped(lambda w: Weight(w.name, select_rows(w.tensor, size, order)))

        rope = replace(self.rope, pairing=other.rope.pairing)
        return replace(self, query=unpaired(self.query), key=unpaired(self.key), rope=rope)


@dataclass(frozen=True)
class GatedGridConvolution(Part):
    """Convolves each channel over neighbouring patches, between two gates."""

    input: Linear
    kernel: Weight
    output: Linear

    def __call__(self, x: Floats, run: Run) -> Floats:
        input_gate, output_gate, values = np.split(self.input(x, run), 3, axis=-1)
        kernel = self.kernel.tensor.array()[:, 0]
        margin = kernel.shape[-1] // 2
        padded = np.pad(input_gate * values, [(margin, margin), (margin, margin), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[1:], axis=(0, 1))
        return self.output(output_gate * np.einsum("rcwyx,wyx->rcw", windows, kernel), run)


@dataclass(frozen=True)
class Block:
    body: Chain
    deepstack: Chain | None = None
    """Makes further embeddings of the block's output, for one of the text model's first layers."""


@dataclass(frozen=True)
class Sizing:
    """How an image is resized, in pixels. None is what the encoder does not state or use."""

    image_size: int | None = None
    longest_edge: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    resample: str | None = None
    tile_size: int | None = None
    min_tiles: int | None = None
    max_tiles: int | None = None
    max_pixels_tolerance: float | None = None
    """An image is cut into tiles if it has more than this many times `max_pixels`."""


@dataclass(frozen=True)
class Tower:
    """From an image to the embeddings that stand for it in the text model's input."""

    inputs: Chain
    blocks: tuple[Block, ...]
    head: Chain
    sizing: Sizing
    patch_size: int
    merge_size: int
    """Patches along each side of the square that becomes one token."""
    text_width: int

    @property
    def output_width(self) -> int:
        return self.text_width * (1 + sum(block.deepstack is not None for block in self.blocks))

    def embed(self, image: Floats, threads: int) -> Floats:
        """`image` is (height, width, 3), in whole tokens. The result is (tokens, output_width)."""
        run = Run(np.zeros((0, 0), np.intp), threads)
        x = self.inputs(image, run)
        further = []
        for block in self.blocks:
            x = block.body(x, run)
            if block.deepstack:
                further.append(block.deepstack(x, run))
        return np.concatenate([self.head(x, run), *further], axis=-1).reshape(-1, self.output_width)
