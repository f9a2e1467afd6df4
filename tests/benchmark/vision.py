"""A model that sees images, beside two runs of convert_hf_to_gguf.py and llama-quantize."""

import ggtools
from tests.benchmark.harness import THREADS, ggtools_command, row, table
from tests.benchmark.speed import warm_up
from tests.support import oracles

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def vision(bench):
    folder = oracles.hub_model(MODEL)
    warm_up(bench, folder / "model.safetensors")
    text = bench.time(oracles.converter_command(folder, bench.out, "f16"))
    lossless = bench.out.replace(bench.work / "smolvlm-f16.gguf")
    projector = bench.time([*oracles.converter_command(folder, bench.out, "f16"), "--mmproj"])
    (theirs,) = bench.scratch.glob("*.gguf")
    their_faults = ggtools.verify(folder, theirs).faults
    route = text + projector + bench.quantize(lossless, "q4_k_m")
    lossless.unlink()

    columns = "ggtools", "peak memory", "llama.cpp", "its memory", "times faster"
    table("SmolVLM-256M to q4_k_m, with an F16 projector", "", *columns)
    for label, options in (
        ("Both files", ()),
        ("The same with `--calibrate norms`", ("--calibrate", "norms")),
    ):
        ours = bench.convert(folder, "--quant", "q4_k_m", *options, repeats=5)
        row(label, ours, ours.memory, route, route.memory, ours.against(route))
    files = [file.replace(bench.work / file.name) for file in [*bench.scratch.glob("*.gguf")]]
    check = bench.time(ggtools_command("verify", folder, *files, "--threads", THREADS), 3)
    print(f"\n`verify` of both: {check}. Faults in llama.cpp's projector: {list(their_faults)}.")
    for file in files:
        file.unlink()
