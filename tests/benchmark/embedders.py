"""Converting embedding models, beside llama.cpp's script."""

from tests.benchmark.harness import row, table
from tests.embedders.support import hub_embedder
from tests.support import oracles

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")


def embedders(bench):
    table("Embedders", "Model", "Type", "ggtools", "convert_hf_to_gguf.py", "Times faster")
    for name in MODELS:
        folder = hub_embedder(name, "vocab.txt")
        for quant in ("f16", "q8_0"):
            ours = bench.convert(folder, "--quant", quant).seconds
            theirs = bench.time(oracles.converter_command(folder, bench.out, quant), 3).seconds
            label = name.partition("/")[2]
            row(label, quant, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}")
