"""Calibrated quantization, beside llama-imatrix and llama-quantize."""

import json

import ggtools
from tests.benchmark.harness import LARGE, THREADS, row, table
from tests.benchmark.quality import ours, show
from tests.support import oracles
from tests.support.places import SAMPLES

_MIXES = ("q4_k_m", "q3_k_m", "q2_k")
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
    ggtools.convert(SAMPLES / "mini-llama", bench.out, calibrate="best", force=True)  # Compiles.
    bench.their_conversion("GPT-2")  # Brings torch into the page cache.
    for path in (lossless, folder / "model.safetensors"):
        bench.floor(path, 0)
    route = bench.their_conversion(LARGE)
    route += bench.run_imatrix(LARGE, 32)
    imatrix = bench.out.replace(bench.work / f"{LARGE}-imatrix-32.gguf")
    route += kept(bench.quantize(lossless, "q4_k_m", imatrix), f"{LARGE}-q4_k_m-32.gguf")
    table(f"The cost of calibrating {LARGE} as q4_k_m", "", "time", "peak memory", "times faster")
    row("Peer: convert, llama-imatrix on 32 chunks, llama-quantize", route, route.memory, "")
    bench.floor(folder / "model.safetensors", 0)
    for method, repeats in (("quick", 5), ("best", 1)):
        timing = bench.convert(folder, "--calibrate", method, repeats=repeats)
        kept(timing, f"{LARGE}-q4_k_m-{method}.gguf")
        row(f"`--calibrate {method}`", timing, timing.memory, timing.against(route))


def generation_speed(bench, file):
    options = ["-m", file, "-t", THREADS, "-p", 0, "-n", 64, "-r", 3, "-o", "json"]
    (result,) = json.loads(oracles.run(oracles.program("llama-bench"), *options).stdout)
    return f"{result['avg_ts']:.1f} ± {result['stddev_ts']:.1f}"


def _files(bench, model, mix):
    methods = ["quick", "best"] if (model, mix) == (LARGE, "q4_k_m") else ["quick"]
    peer = bench.their_quant(model, mix, 32)
    return {"peer": peer} | {method: ours(bench, model, mix, method) for method in methods}


def calibration_quality(bench):
    texts = bench.evaluation_text, code_text(bench)
    table(
        "KL divergence after calibration",
        *("model", "mix", "method", "size"),
        *("WikiText-2", "over the peer's", "C and C++", "over the peer's"),
    )
    cases = [(LARGE, mix) for mix in _MIXES] + [("SmolLM2-360M", "q4_k_m"), ("GPT-2", "q4_k_m")]
    for model, mix in cases:
        files = _files(bench, model, mix)
        for method, file in files.items():
            megabytes = file.stat().st_size / 1e6
            cells = []
            for text in texts:
                kl, peer = (bench.kl(model, each, text) for each in (file, files["peer"]))
                cells += [show(kl), "" if method == "peer" else f"{kl[0] / peer[0]:.2f}"]
            row(model, f"`{mix}`", method, f"{megabytes:,.1f} MB", *cells)


def generation(bench):
    table(f"Generation by {LARGE} as q4_k_m in llama.cpp", "file", "tokens a second")
    for method, file in _files(bench, LARGE, "q4_k_m").items():
        row(method, generation_speed(bench, file))
