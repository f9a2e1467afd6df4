"""Weight error and KL divergence, beside llama-quantize's files."""

import math
from collections import Counter

import ggtools
from tests.benchmark.harness import LARGE, MODELS, THREADS, USUAL_MIXES, row, table


def show(kl):
    return f"{kl[0]:.4f} ± {kl[1]:.4f}"


def ours(bench, model, mix, method="norms", imatrix=None):
    """Our file. It is kept, so empty the work folder of these after changing an encoder."""
    options = {"calibrate": method, "imatrix": imatrix, "force": True}
    name = f"{model}-{mix}-{'imatrix' if imatrix else method}.gguf"
    return bench.keep(name, lambda: ggtools.convert(bench.folder(model), bench.out, mix, **options))


def error_by_type(source, file):
    """RMS error, over all the weights of each type."""
    squares, counts = Counter(), Counter()
    for change in ggtools.diff(source, file, threads=THREADS).changed:
        count = math.prod(change.shapes[0])
        squares[change.types[1]] += change.rmse**2 * count
        counts[change.types[1]] += count
    return {name: math.sqrt(squares[name] / counts[name]) for name in squares if name[0] == "Q"}


def default_search(bench):
    """The default, which takes importance from the norms, against none at all."""
    table(
        "q4_k_m with and without importance from the norms",
        "model",
        "`--calibrate`",
        "RMSE over llama-quantize's",
        "KL divergence",
        "llama-quantize",
    )
    for model in MODELS:
        source, theirs = bench.lossless(model), bench.their_quant(model, "q4_k_m")
        expected = error_by_type(source, theirs)
        for method in ("none", "norms"):
            file = ours(bench, model, "q4_k_m", method)
            ratios = ", ".join(
                f"{name} {error / expected[name]:.3f}"
                for name, error in sorted(error_by_type(source, file).items())
            )
            row(model, method, ratios, show(bench.kl(model, file)), show(bench.kl(model, theirs)))


def every_mix(bench):
    quantized = [name for name in USUAL_MIXES if "f16" not in name and name != "f32"]
    for model, mixes in (("GPT-2", quantized), (LARGE, ["q4_k_m", "q3_k_m", "q2_k"])):
        table(
            f"KL divergence on {model}",
            "mix",
            "ggtools",
            "llama-quantize",
            "with an imatrix",
            "llama-quantize",
        )
        for mix in mixes:
            cells = []
            for used in (0, 32):
                theirs = bench.their_quant(model, mix, used)
                imatrix = bench.imatrix(model, used) if used else None
                cells += [
                    show(bench.kl(model, file))
                    for file in (ours(bench, model, mix, imatrix=imatrix), theirs)
                ]
            row(f"`{mix}`", *cells)
