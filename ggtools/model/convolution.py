"""Causal convolution along the positions, and the layer that mixes tokens with nothing else."""

from dataclasses import dataclass

import numpy as np

from ggtools.model.parts import Linear, Part
from ggtools.model.run import Run, Weight
from ggtools.quant.codec import Floats


def convolve(kernel: Weight, x: Floats, run: Run) -> Floats:
    """Each channel on its own. `kernel` is (channels, taps), and the last tap is the present."""
    taps = kernel.tensor.array().T
    sequences, count, channels = x.shape
    history = run.state(kernel.name, sequences, len(taps) - 1, channels)
    padded = np.concatenate([history, x], axis=1)
    history[:] = padded[:, count:]
    out: Floats = x * taps[-1]
    for age, tap in enumerate(taps[:-1]):
        out += padded[:, age : age + count] * tap
    return out


@dataclass(frozen=True)
class ShortConvolution(Part):
    """A convolution with a gate before it and one after."""

    projection: Linear
    """The two gates and the values, in that order."""
    convolution: Weight
    output: Linear

    def __call__(self, x: Floats, run: Run) -> Floats:
        before, after, values = np.split(self.projection(x, run), 3, axis=-1)
        return self.output(after * convolve(self.convolution, before * values, run), run)
