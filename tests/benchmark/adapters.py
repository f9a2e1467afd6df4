"""Adapter files, beside convert_lora_to_gguf.py."""

import json
import sys

import numpy as np

import ggtools
from tests.benchmark.harness import LARGE, row, table
from tests.support import oracles

_RANKS = (16, 64)


def _adapter(bench, rank):
    """Random factors for every linear layer, named and typed as PEFT saves them."""
    base = bench.folder(LARGE)
    folder = bench.work / f"{LARGE}-lora-{rank}"
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    tensors = {}
    for name, weight in ggtools.open(base).tensors.items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            shapes = {"A": (rank, weight.columns), "B": (weight.rows, rank)}
            for letter, shape in shapes.items():
                tensors[f"{module}.lora_{letter}.weight"] = 0.02 * random.standard_normal(
                    shape, "f4"
                )
    ggtools.save(folder / "adapter_model.safetensors", tensors, {"format": "pt"}, force=True)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    settings["base_model_name_or_path"] = str(base)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def adapters(bench):
    base = bench.folder(LARGE)
    script = oracles.llama_cpp_source() / "convert_lora_to_gguf.py"
    columns = "ggtools", "peak memory", "llama.cpp", "its memory", "times faster"
    table(f"An adapter file for every linear layer of {LARGE}", "rank", "type", *columns)
    for rank in _RANKS:
        folder = _adapter(bench, rank)
        for quant in ("f32", "f16"):
            command = [sys.executable, script, folder, "--base", base, "--outtype", quant]
            theirs = bench.time([*command, "--outfile", bench.out], 3)
            ours = bench.convert(folder, "--adapter", "--quant", quant, repeats=5)
            row(rank, quant, ours, ours.memory, theirs, theirs.memory, ours.against(theirs))
    assert ggtools.verify(folder, bench.out).ok
