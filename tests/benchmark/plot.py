"""The manual's plot of size against KL divergence."""

from tests.benchmark.harness import LARGE
from tests.benchmark.low_bits import BEST_MIXES, best_within
from tests.benchmark.quality import ours

_MIXES = ("iq2_xxs", "iq2_m", "q2_k", "iq3_m", "q3_k_m", "q4_k_m")
PEER = "llama-imatrix + llama-quantize"
DEFAULT = "ggtools, default"
BEST = "ggtools, best"
_TICKS = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20]


def draw(series, path):
    """`series` has each maker's points, by mix: megabytes, KL divergence and its error."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    for maker, points in series.items():
        columns = zip(*sorted(points.values()), strict=True)
        axes.errorbar(*columns, fmt="s--" if maker == PEER else "o-", capsize=3, label=maker)
    for mix, (megabytes, kl, _) in series[PEER].items():
        axes.annotate(mix, (megabytes, kl), (6, 6), textcoords="offset points")
    axes.set(xlabel="file size (MB)", ylabel="KL divergence on WikiText-2", title=LARGE)
    axes.set_yscale("log")
    axes.set_yticks(_TICKS, map(str, _TICKS))
    axes.margins(x=0.1)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def plot(bench):
    """It uses the files that the sections on quality have left, and writes quality.png."""
    best = {mix: best_within(bench, LARGE, mix) for mix in BEST_MIXES}
    files = {
        PEER: {mix: bench.their_quant(LARGE, mix, 32) for mix in _MIXES},
        DEFAULT: {mix: ours(bench, LARGE, mix, "quick") for mix in _MIXES},
        BEST: best | {"q4_k_m": ours(bench, LARGE, "q4_k_m", "best")},
    }

    def point(file):
        return file.stat().st_size / 1e6, *bench.kl(LARGE, file)

    series = {maker: {mix: point(f) for mix, f in own.items()} for maker, own in files.items()}
    draw(series, bench.work / "quality.png")
