"""`release`, beside llama.cpp's tools making and measuring the same ladder."""

import shutil

import ggtools
from ggtools.ops.release import LADDER
from ggtools.publishing import importance, quality
from tests.benchmark.harness import KL_CHUNKS, LARGE, THREADS, ggtools_command, row, table
from tests.benchmark.quality import ours
from tests.support import oracles
from tests.support.places import MINI

_USUAL_IMATRIX_CHUNKS = 32
_CHUNK = 512


def _their_ladder(bench, model, folder):
    """The time to quantize, which does not depend on the tokens behind the importance matrix."""
    timings = []
    for mix in LADDER:
        timings.append(bench.quantize(bench.lossless(model), mix, folder / "imatrix.gguf"))
        bench.out.replace(folder / f"{mix}.gguf")
    return sum(timings[1:], timings[0])


def _their_measuring(bench, model, folder, chunks, length):
    """llama-perplexity runs every token of a chunk, but scores only its second half."""
    base = folder / "base.kld"
    program = oracles.program("llama-perplexity")
    command = [program, "-c", length, "-b", length, "-t", THREADS, "--kl-divergence-base", base]
    text = ["-f", bench.evaluation_text, "--chunks", chunks]
    total = bench.time([*command, "-m", bench.lossless(model), *text])
    for mix in LADDER:
        total += bench.time([*command, "-m", folder / f"{mix}.gguf", "--kl-divergence"])
    return total


def release(bench, model=LARGE):
    """Each row gives the peers' time for the tokens that it names. Ours is always the default."""
    source = bench.folder(model)
    ggtools.release(MINI, bench.scratch / "compiled")
    bench.lossless(model)  # Brings torch into the page cache, if it must convert.
    bench.floor(source / "model.safetensors", 0)
    command = ggtools_command("release", source, bench.scratch / "release", "--threads", THREADS)
    timing = bench.time(command, repeats=3)

    folder = bench.work / "their-release"
    folder.mkdir(exist_ok=True)
    converting = bench.their_conversion(model)
    calibrating = bench.run_imatrix(model, 1, importance.TOKENS)
    bench.out.replace(folder / "imatrix.gguf")
    quantizing = _their_ladder(bench, model, folder)
    measuring = _their_measuring(bench, model, folder, 1, quality.TOKENS)

    table(
        f"A release of {model} as {', '.join(LADDER)}",
        *("", "tokens to calibrate", "tokens to measure"),
        *("convert", "llama-imatrix", "llama-quantize", "llama-perplexity"),
        *("in all", "peak memory", "times as long"),
    )
    same = importance.TOKENS, quality.TOKENS
    row("`ggtools release`", *same, "", "", "", "", timing, timing.memory, 1)

    def peers(label, tokens, calibrating, measuring):
        total = converting + calibrating + quantizing + measuring
        steps = converting, calibrating, quantizing, measuring
        row(label, *(f"{n:,}" for n in tokens), *steps, total, total.memory, timing.against(total))

    peers("llama.cpp, on as many tokens", same, calibrating, measuring)
    peers(
        "llama.cpp, on the tokens of our other tables",
        (_USUAL_IMATRIX_CHUNKS * _CHUNK, KL_CHUNKS * _CHUNK),
        bench.run_imatrix(model, _USUAL_IMATRIX_CHUNKS),
        _their_measuring(bench, model, folder, KL_CHUNKS, _CHUNK),
    )
    shutil.rmtree(folder)


def check(bench):
    file = ours(bench, LARGE, "q4_k_m", "quick")
    table(f"Looking into {LARGE} as q4_k_m", "", "command", "peak memory", "API")
    for name in ("check", "dump"):
        call = getattr(ggtools, name)
        call(file)  # Compiles.
        timing = bench.time(ggtools_command(name, file), repeats=5)
        row(f"`{name}`", timing, timing.memory, bench.api(lambda call=call: call(file)))
