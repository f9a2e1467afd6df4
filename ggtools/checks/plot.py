"""The picture that `verify --plot` draws."""

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

from ggtools.checks.agreement import Agreement
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.pipeline.execute import Workers, write
from ggtools.pipeline.plan import Output
from ggtools.pipeline.targets import check_targets

_FORMATS = ("png", "svg", "pdf")


class Plot:
    """Made before the measuring, so that it refuses early."""

    def __init__(self, path: StrPath, inputs: Sequence[Path], force: bool) -> None:
        self.path = Path(path)
        self.force = force
        self.format = self.path.suffix.lower().removeprefix(".")
        if self.format not in _FORMATS:
            raise GGToolsError(f"{path} must end in .{', .'.join(_FORMATS)}")
        if importlib.util.find_spec("matplotlib") is None:
            raise GGToolsError(
                '--plot needs matplotlib: in the checkout, run pip install ".[plot]"'
            )
        check_targets([self.path], inputs, force)

    def save(self, files: Sequence[tuple[str, int, Agreement]]) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(11, 4.5), layout="constrained")
        by_size, by_layer = figure.subplots(1, 2)
        for name, size, figures in files:
            label = " " + Path(name).name.replace("$", r"\$")  # Neither mathematics nor hidden.
            by_size.errorbar(size / 1e6, figures.kl, figures.kl_error, fmt="o", capsize=3)
            by_layer.plot([100 * error for error in figures.layer_errors], marker=".", label=label)
        by_size.set(xlabel="file size (MB)", ylabel="KL divergence from the source")
        by_layer.set(xlabel="layer", ylabel="error in the layer's output (%)")
        by_layer.xaxis.set_major_locator(MaxNLocator(integer=True))
        for axes in (by_size, by_layer):
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.3)
        if files:
            figure.legend(loc="outside right upper")
        image = io.BytesIO()
        figure.savefig(image, format=self.format, dpi=120)
        write([Output(self.path, image.getvalue(), image.tell())], (), self.force, Workers(1))
