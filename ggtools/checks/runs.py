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

    From sequence `first_twin` on, there is one twin for each file. A twin runs the source's graph
    on the file's decoded weights, as far as their type explains them. So it is what the file
    should compute.
    """

    tallies: Sequence[Tally] = ()
    first_twin: int | None = None

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        flat = np.ascontiguousarray(x.reshape(-1, x.shape[-1]))
        out = np.empty((len(flat), weight.tensor.rows), np.float32)
        own = self.rows_of(0, self.first_twin or len(self.ids))
        inputs = flat[own] if own.stop else flat  # Only a twin may have reached an expert.
        top = (weight.expert or 0) * weight.tensor.rows
        pairs = [tally.pair_of(weight.stack or weight.tensor) for tally in self.tallies]
        fresh = [
            pair is not None and tally.claim(pair, weight.expert)
            for pair, tally in zip(pairs, self.tallies, strict=True)
        ]

        twins = [self._twin_rows(index) for index in range(len(pairs))]
        own_inputs, *twin_inputs = (Inputs(flat[rows]) for rows in (own, *twins))

        def compute(rows: tuple[int, int]) -> None:
            stored, outputs = weight.tensor.read(*rows), slice(*rows)
            own_inputs.times(stored, weight.tensor.dtype, out[own, outputs])
            if not any(fresh) and self.first_twin is None:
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

    def _twin_rows(self, index: int) -> slice:
        if self.first_twin is None:
            return slice(0, 0)
        return self.rows_of(self.first_twin + index, self.first_twin + index + 1)


@dataclass
class FileRun(Run):
    """Runs a file. In the sequences `on_cpu`, weights get 8-bit inputs, as in llama.cpp."""

    on_cpu: range = range(0)

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        if self.on_cpu and (block := activation_block(weight.tensor.dtype)):
            rows = self.rows_of(self.on_cpu.start, self.on_cpu.stop)
            x = x.copy()
            flat = x.reshape(-1, x.shape[-1])
            flat[rows] = round_activations(flat[rows], block)
        return super().multiply(weight, x)
