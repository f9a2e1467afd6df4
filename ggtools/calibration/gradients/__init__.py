"""Gradients through the forward pass's parts, to learn which outputs the predictions depend on.

`back(part, x, g, run)` turns the gradient g at a part's output into that at its input x. They
only rank tensors by sensitivity, so small paths (routers, gates, a recurrence) are approximated.
"""

from ggtools.calibration.gradients import mixers  # noqa: F401  It registers its parts.
from ggtools.calibration.gradients.parts import Tracing, back

__all__ = ["Tracing", "back"]
