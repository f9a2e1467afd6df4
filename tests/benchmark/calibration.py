"""Calibrated quantization, beside llama-imatrix and llama-quantize."""

import json

import ggtools
from tests.benchmark.harness import LARGE, MODELS, THREADS, row, table
from tests.benchmark.quality import ours, show
from tests.support import oracles

_MIXES = ("q4_k_m", "q3_k_m", "q2_k")
_BEST = {(LARGE, "q4_k_m"), ("GPT-2", "q4_k_m")}
_SOURCES = ("src/llama-grammar.cpp", "ggml/src/ggml-alloc.c", "common/arg.cpp", "src/unicode.cpp")


def code_text(bench):
    """The second text: excerpts of llama.cpp's C and C++."""
    texts = [(oracles.llama_cpp_source() / name).read_text("utf-8") for name in _SOURCES]
    path = bench.work / "code.txt"
    path.write_text(
        "".join(text[at : at + 1500] for at in (4000, 9000, 14000) for text in texts), "utf-8"
    )
    return path


def calibration_cost(bench):
    """Times both routes, and keeps their files for `calibration_quality`."""

    def kept(timing, name):
        bench.out.replace(bench.work / name)
        return timing

    lossless, folder = bench.lossless(LARGE), bench.folder(LARGE)
    ggtools.convert(bench.folder("GPT-2"), bench.out, calibrate="quick", force=True)  # Compiles.
    bench.their_conversion("GPT-2")  # Brings torch into the page cache.
    for path in (lossless, folder / "model.safetensors"):
        bench.floor(path, 0)
    first_step = bench.their_conversion(LARGE)
    measuring = kept(bench.run_imatrix(LARGE, 32), f"{LARGE}-imatrix-32.gguf")
    quantizing = kept(
        bench.quantize(lossless, "q4_k_m", bench.imatrix(LARGE, 32)), f"{LARGE}-q4_k_m-32.gguf"
    )
    route, short_route = (
        first_step + step + quantizing
        for step in (measuring, bench.run_imatrix(LARGE, 1, QUICK_TOKENS))
    )
    table(
        f"The cost of calibrating {LARGE} as q4_k_m",
        "",
        "time",
        "peak memory",
        "times faster than the peer",
    )
    row("Peer: convert, llama-imatrix on 32 chunks, llama-quantize", route, route.memory, "")
    row(f"The same on {QUICK_TOKENS} tokens", short_route, short_route.memory, "")
    quick = kept(bench.convert(folder, "--calibrate", "quick"), f"{LARGE}-q4_k_m-quick.gguf")
    row(
        "`--calibrate quick`",
        quick,
        quick.memory,
        f"{quick.against(route)} ({quick.against(short_route)} on as few tokens)",
    )
    best = bench.convert(folder, "--calibrate", "best", repeats=1)
    kept(best, f"{LARGE}-q4_k_m-best.gguf")
    row("`--calibrate best`", best, best.memory, f"{route.seconds / best.seconds:.2f}")


def generation_speed(bench, file):
    options = ["-m", file, "-t", THREADS, "-p", 0, "-n", 64, "-r", 3, "-o", "json"]
    (result,) = json.loads(oracles.run(oracles.program("llama-bench"), *options).stdout)
    return f"{result['avg_ts']:.1f} ± {result['stddev_ts']:.1f}"


def _files(bench, model, mix):
    methods = ("norms", "quick", "best") if model == LARGE else ("quick", "best")
    peer = bench.their_quant(model, mix, 32)
    return {"peer": peer} | {method: ours(bench, model, mix, method) for method in methods}


def _judge(bench, activations):
    texts = bench.evaluation_text, code_text(bench)
    table(
        f"KL divergence after calibration, with {activations} activations",
        *("model", "mix", "method", "size"),
        *("WikiText-2", "against the peer", "C and C++", "against the peer"),
    )
    cases = [(LARGE, mix) for mix in _MIXES] + [(m, "q4_k_m") for m in MODELS if m != LARGE]
    for model, mix in cases:
        files = _files(bench, model, mix)
        for method, file in files.items():
            cells = []
            for text in texts:
                kl, peer = (bench.kl(model, f, text, activations) for f in (file, files["peer"]))
                cells += [show(kl), f"{kl[0] / peer[0] - 1:+.0%}" * (method != "peer")]
            row(model, f"`{mix}`", method, f"{file.stat().st_size / 1e6:,.1f} MB", *cells)


def calibration_quality(bench):
    for activations in ("8-bit", "float"):
        _judge(bench, activations)
    points = {}
    for mix in _MIXES:
        for method, file in _files(bench, LARGE, mix).items():
            points.setdefault(method, []).append(
                (file.stat().st_size / 1e6, *bench.kl(LARGE, file))
            )
    plot(points, bench.work / "calibration.png")


def generation(bench):
    table("Generation in llama.cpp, tokens a second", "mix", "peer's file", "`best`")
    for mix in _MIXES:
        files = bench.their_quant(LARGE, mix, 32), ours(bench, LARGE, mix, "best")
        row(f"`{mix}`", *(generation_speed(bench, file) for file in files))


def plot(points, path):
    from matplotlib.figure import Figure

    labels = {
        "peer": "llama-imatrix + llama-quantize",
        "norms": "ggtools, plain",
        "quick": "ggtools, quick",
        "best": "ggtools, best",
    }
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, series in points.items():
        axes.errorbar(
            *zip(*series, strict=True),
            fmt="s--" if method == "peer" else "o-",
            capsize=3,
            label=labels[method],
        )
    ticks = [0.01, 0.02, 0.05, 0.1, 0.2]
    axes.set(
        xlabel="file size (MB)",
        ylabel="KL divergence on WikiText-2",
        yscale="log",
        title=f"{LARGE} at the sizes of q3_k_m and q4_k_m",
    )
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
