"""The two forward passes of a verification. Each carries extra sequences, to read weights once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggtools.checks.tally import Tally
from ggtools.dtypes import F32
from ggtools.model.run import Run, Weight
from ggtools.quant.activations import activation_block, round_activations
from ggtools.quant.codec import Floats, decode
from ggtools.quant.product import Inputs


@dataclass
class SourceRun(Run):
    """Runs the source, and shows each weight that it reads to the files' tallies.

    A twin runs the source's graph on a file's decoded weights, as far as their type explains them.
    So it is what that file should compute.
    """

    own: range = range(0)
    """The tokens, in `ids.flat`, that run on the source's weights."""
    tallies: Sequence[Tally] = ()
    twins: Sequence[range] = ()
    """The tokens of each file's twin. Those of no range are not multiplied."""

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        flat = np.ascontiguousarray(x.reshape(-1, x.shape[-1]))
        out = np.zeros((len(flat), weight.tensor.rows), np.float32)
        own = self.rows_between(self.own.start, self.own.stop)
        inputs = flat[own] if own.stop else flat  # Only a twin may have reached an expert.
        top = (weight.expert or 0) * weight.tensor.rows
        pairs = [tally.pair_of(weight.stack or weight.tensor) for tally in self.tallies]
        fresh = [
            pair is not None and tally.claim(pair, weight.expert)
            for pair, tally in zip(pairs, self.tallies, strict=True)
        ]

        twins = [self.rows_between(twin.start, twin.stop) for twin in self.twins]
        own_inputs, *twin_inputs = (Inputs(flat[rows]) for rows in (own, *twins))

        def compute(rows: tuple[int, int]) -> None:
            stored = weight.tensor.read(*rows)
            outputs = slice(*rows)
            own_inputs.times(stored, weight.tensor.dtype, out[own, outputs])
            if not any(fresh) and not any(each.tokens for each in twin_inputs):
                return
            source = decode(stored, weight.tensor.dtype)
            for n, (tally, pair) in enumerate(zip(self.tallies, pairs, strict=True)):
                values = source
                if pair and fresh[n]:
                    values = tally.add(pair, top + rows[0], source, inputs)
                elif pair and twin_inputs[n].tokens:
                    values, _ = tally.examine(pair, top + rows[0], source, inputs)
                twin_inputs[n].times(values.view(np.uint8), F32, out[twins[n], outputs])

        self.for_each_piece(compute, weight.tensor, len(flat))
        return out.reshape(*x.shape[:-1], -1)


@dataclass
class FileRun(Run):
    """Runs a file. Its ranges are of tokens, in `ids.flat`."""

    on_cpu: range = range(0)
    """These get 8-bit inputs for quantized weights, as in llama.cpp."""
    unused: int = 0
    """So many tokens at the end are not multiplied."""

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        flat = x.reshape(-1, x.shape[-1])
        used = self.rows_between(0, self.ids.size - self.unused)
        if self.on_cpu and (block := activation_block(weight.tensor.origin)):
            rows = self.rows_between(self.on_cpu.start, self.on_cpu.stop)
            flat = flat.copy()
            flat[rows] = round_activations(flat[rows], block)
        out = np.zeros((len(flat), weight.tensor.rows), np.float32)
        self.multiply_into(out[used], weight.tensor, flat[used])
        return out.reshape(*x.shape[:-1], -1)
