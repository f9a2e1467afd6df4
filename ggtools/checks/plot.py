"""The picture that `verify --plot` and `release` draw."""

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


Point = tuple[str, int, Agreement]
"""A file's name, its bytes and its figures."""


def is_possible() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def short_labels(names: Sequence[str]) -> list[str]:
    """Without the words with which all the names begin, or their ending: often just the mix."""
    words = [name.removesuffix(".gguf").split("-") for name in names]
    while len(words) > 1 and all(len(each) > 1 and each[0] == words[0][0] for each in words):
        words = [each[1:] for each in words]
    return ["-".join(each) for each in words]


def _literal(label: str) -> str:
    """matplotlib would take $ for mathematics, and hide a label that begins with _."""
    return " " + label.replace("$", r"\$")


def draw(files: Sequence[Point], form: str) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    by_size, by_layer = figure.subplots(1, 2)
    labels = short_labels([name for name, _, _ in files])
    for label, (name, size, figures) in zip(labels, files, strict=True):
        point = size / 1e6, figures.kl
        by_size.errorbar(*point, figures.kl_error, fmt="o", capsize=3)
        by_size.annotate(_literal(label), point, xytext=(2, 5), textcoords="offset points")
        errors = [100 * error for error in figures.layer_errors]
        by_layer.plot(errors, marker=".", label=_literal(name))
    by_size.set(xlabel="file size (MB)", ylabel="KL divergence from the source")
    by_size.margins(0.15)  # Room for the labels.
    by_layer.set(xlabel="layer", ylabel="error in the layer's output (%)")
    by_layer.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (by_size, by_layer):
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    if files:
        figure.legend(loc="outside right upper")
    image = io.BytesIO()
    figure.savefig(image, format=form, dpi=120)
    return image.getvalue()


class Plot:
    """Made before the measuring, so that it refuses early."""

    def __init__(self, path: StrPath, inputs: Sequence[Path], force: bool) -> None:
        self.path = Path(path)
        self.force = force
        self.format = self.path.suffix.lower().removeprefix(".")
        if self.format not in _FORMATS:
            raise GGToolsError(f"{path} must end in .{', .'.join(_FORMATS)}")
        if not is_possible():
            raise GGToolsError(
                '--plot needs matplotlib: in the checkout, run pip install ".[plot]"'
            )
        check_targets([self.path], inputs, force)

    def save(self, files: Sequence[Point]) -> None:
        image = draw(
            [(Path(name).name, size, figures) for name, size, figures in files], self.format
        )
        write([Output(self.path, image, len(image))], (), self.force, Workers(1))
