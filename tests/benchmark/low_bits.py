"""The mixes of 1 to 3 bits, beside llama-quantize with an importance matrix of 32 chunks."""

import ggtools
from tests.benchmark.calibration import code_text
from tests.benchmark.harness import LARGE, LOW_BIT_MIXES, row, table
from tests.benchmark.quality import ours, show
from tests.benchmark.speed import warm_up

_MIXES = {"GPT-2": LOW_BIT_MIXES, LARGE: ("iq3_m", "iq2_m", "iq2_xxs")}
BEST_MIXES = ("iq3_m", "iq2_m")


def low_bit_speed(bench):
    """Both tools start from the same GGUF file. The peer's files are kept for `low_bit_quality`."""
    for model, mixes in _MIXES.items():
        lossless = bench.lossless(model)
        imatrix = bench.imatrix(model, 32)
        warm_up(bench, lossless)
        table(
            f"{model} to the low-bit mixes",
            "mix",
            "ggtools",
            "peak memory",
            "llama-quantize",
            "times faster",
            "by default, with no imatrix",
        )
        for mix in mixes:
            guided = bench.convert(lossless, "--quant", mix, "--imatrix", imatrix)
            default = bench.convert(lossless, "--quant", mix)
            peer = bench.quantize(lossless, mix, imatrix)
            bench.out.replace(bench.their_path(model, mix, 32))
            row(f"`{mix}`", guided, guided.memory, peer, guided.against(peer), default)


def best_within(bench, model, mix):
    """In no more bytes than the peer's file."""
    size = bench.their_quant(model, mix, 32).stat().st_size
    return bench.keep(
        f"{model}-{mix}-size.gguf",
        lambda: ggtools.convert(bench.folder(model), bench.out, size=size, force=True),
    )


def _files(bench, model, mix):
    theirs = bench.their_quant(model, mix, 32)
    files = {
        "llama-quantize": theirs,
        "same imatrix": ours(bench, model, mix, imatrix=bench.imatrix(model, 32)),
        "default": ours(bench, model, mix, "quick"),
    }
    if mix in BEST_MIXES:
        files["`best`, by `--size`"] = best_within(bench, model, mix)
    return files


def low_bit_quality(bench):
    texts = (bench.evaluation_text, code_text(bench))
    for model, mixes in _MIXES.items():
        table(f"KL divergence of low-bit {model}", "mix", "made by", "MB", "prose", "code")
        for mix in mixes:
            for maker, file in _files(bench, model, mix).items():
                figures = (show(bench.kl(model, file, text)) for text in texts)
                row(f"`{mix}`", maker, f"{file.stat().st_size / 1e6:,.1f}", *figures)
