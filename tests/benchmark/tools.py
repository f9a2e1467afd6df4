"""The file tools, beside a plain copy and transformers."""

import sys

import ggtools
from tests.benchmark.harness import LARGE, ggtools_command, row, table

_THROUGH_TRANSFORMERS = """
import sys, torch, transformers
folder, name, out = sys.argv[1:]
loader = transformers.AutoModelForCausalLM
model = loader.from_pretrained(folder, gguf_file=name, dtype=torch.bfloat16)
model.config.quantization_config = model.hf_quantizer = None
model.save_pretrained(out)
transformers.AutoTokenizer.from_pretrained(folder, gguf_file=name).save_pretrained(out)
"""


def tools(bench):
    model, back = bench.their_quant(LARGE, "q4_k_m"), bench.scratch / "back"
    parts = ggtools.split(model, bench.work / "part.gguf", "300MB", force=True).paths
    start_up = bench.time(ggtools_command("dump", model), 5)
    copy = bench.time(["cp", "--reflink=never", model, bench.out], 5) + start_up
    table(
        f"File tools on {LARGE} as q4_k_m",
        "",
        "ggtools",
        "peak memory",
        "compared with",
        "",
        "ratio",
    )
    for name, arguments in (
        ("edit", [model, bench.out, "--set", "general.name=new"]),
        ("split", [model, bench.out, "--max-size", "300MB"]),
        ("merge", [parts[0], bench.out]),
    ):
        ours = bench.time(ggtools_command(name, *arguments), 5)
        row(
            f"`{name}`",
            ours,
            ours.memory,
            "`cp` plus start-up",
            copy,
            f"{ours.seconds / copy.seconds:.2f} times as long",
        )
    ours = bench.time(ggtools_command("export", model, back), 3)
    peer = bench.time([sys.executable, "-c", _THROUGH_TRANSFORMERS, model.parent, model.name, back])
    row(
        "`export`",
        ours,
        ours.memory,
        f"transformers ({peer.memory})",
        peer,
        f"{ours.against(peer)} times faster",
    )
    for label, arguments in (
        ("`size` of the folder", ["size", bench.folder(LARGE)]),
        ("`size` of the GGUF", ["size", model]),
        ("`dump`", ["dump", model]),
        ("`diff`", ["diff", model, parts[0]]),
    ):
        ours = bench.time(ggtools_command(*arguments), 3)
        row(label, ours, ours.memory, "", "", "")
    for part in parts:
        part.unlink()
