"""Speed and memory across families, source formats and sizes, on random weights."""

import json
import os
import shutil
import statistics

import ggtools
from ggtools.families.falcon.config import MULTIPLIERS
from tests.benchmark import synthetic
from tests.benchmark.harness import LARGE, THREADS, ggtools_command, row, table
from tests.benchmark.speed import warm_up
from tests.support.places import SAMPLES

_SIZES = {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "intermediate_size": 8192,
    "num_hidden_layers": 12,
}
_EXPERTS = {
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
}
_ROUTED = {
    "n_routed_experts": 32,
    "moe_intermediate_size": 1536,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 4,
}
_MULTIPLIERS = dict.fromkeys(MULTIPLIERS, 0.3) | {"mlp_multipliers": [0.3] * 2}
FAMILIES = {
    "Llama": ({"model_type": "llama"}, None),
    "Qwen3.5": ({"model_type": "qwen3_5_text"}, None),
    "Qwen3.5-MoE": (
        {"model_type": "qwen3_5_moe_text", "num_experts": 48, "num_hidden_layers": 4},
        None,
    ),
    "Gemma 4": (
        {"model_type": "gemma4_text", "vocab_size_per_layer_input": 49152, "num_hidden_layers": 10},
        None,
    ),
    "Ministral 3": ({"model_type": "ministral3"}, None),
    "LFM2": ({"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 11]}, None),
    "LFM2-MoE": ({"model_type": "lfm2_moe", "num_hidden_layers": 4}, None),
    "LFM3": ({"model_type": "lfm3"}, None),
    "Qwen3-Next": ({"model_type": "qwen3_next", "num_experts": 48, "num_hidden_layers": 4}, None),
    "Nemotron-H": ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-M-M*-" * 2}, None),
    "Nemotron-H, MoE": (
        {"model_type": "nemotron_h", "hybrid_override_pattern": "MEM*E" * 2} | _ROUTED,
        None,
    ),
    "GLM-4": ({"model_type": "glm4"}, None),
    "GLM-4-MoE": ({"model_type": "glm4_moe"} | _ROUTED, None),
    "GLM-4-MoE-Lite": ({"model_type": "glm4_moe_lite"} | _ROUTED, None),
    "DeepSeek-V3": ({"model_type": "deepseek_v3"} | _ROUTED, None),
    "Muse Glimmer": ({"model_type": "muse_glimmer_text"}, None),
    "Granite MoE": ({"model_type": "granitemoe"} | _EXPERTS, None),
    "Granite hybrid": ({"model_type": "granitemoehybrid"} | _EXPERTS, None),
    "MiniMax-M2": ({"model_type": "minimax_m2"} | _EXPERTS, None),
    "Cohere2": ({"model_type": "cohere2"}, None),
    "Falcon-H1": ({"model_type": "falcon_h1"} | _MULTIPLIERS, None),
    "EXAONE 4": ({"model_type": "exaone4", "sliding_window": None}, None),
    "GPT-NeoX": ({"model_type": "gpt_neox"}, None),
    "gpt-oss, BF16": ({"model_type": "gpt_oss"} | _EXPERTS, None),
    "gpt-oss, MXFP4": ({"model_type": "gpt_oss"} | _EXPERTS, "MXFP4"),
    **{f"Llama, {name}": ({"model_type": "llama"}, name) for name in synthetic.PACKINGS},
}


class Ratios:
    """Rows that give each model's time for a weight as a multiple of the first row's.

    The machine's speed drifts, so the first model is timed again between the runs of each other.
    """

    def __init__(self, bench, title):
        self.bench, self.first = bench, None
        table(title, "model", "weights", "time", "ns a weight", "against the first", "peak memory")

    def _run(self, folder, **options):
        arguments = "--quant", "q4_k_m", "--no-tokenizer"
        timing = self.bench.convert(folder, *arguments, repeats=1, **options)
        return timing, ggtools.open(self.bench.out).parameters

    def add(self, label, folder, **options):
        """The first folder must stay as it is."""
        self.first = self.first or folder
        os.sync()
        _, count = self._run(folder, **options)  # Compiles.
        pairs = [(self._run(self.first), self._run(folder, **options)[0]) for _ in range(5)]
        ratio = statistics.median(
            own.seconds / count / (first.seconds / weights) for (first, weights), own in pairs
        )
        timing = sorted((own for _, own in pairs), key=lambda each: each.seconds)[len(pairs) // 2]
        nanoseconds = f"{1e9 * timing.seconds / count:.2f}"
        row(label, f"{count / 1e9:.2f} G", timing, nanoseconds, f"{ratio:.2f}", timing.memory)

    @property
    def free_folder(self):
        (parent := self.bench.work / "synthetic").mkdir(exist_ok=True)
        return parent / ("other" if self.first else "first")


def families(bench):
    rows = Ratios(bench, "Families and quantized sources to q4_k_m")
    for label, (config, packing) in FAMILIES.items():
        rows.add(label, synthetic.save(rows.free_folder, _SIZES | config, packing))
    shutil.rmtree(rows.free_folder.parent)


def _dense_25b():
    return json.loads((SAMPLES / "configs" / "dense-25b.json").read_text())


def scale(bench):
    folder = bench.work / "synthetic"
    warm_up(bench, bench.folder(LARGE) / "model.safetensors")
    rows = Ratios(bench, "Scale")
    rows.add(LARGE, bench.folder(LARGE))
    synthetic.save(folder, _dense_25b() | {"num_hidden_layers": 4})
    rows.add("dense-25b's shapes, 4 layers, under a 1 GB cap", folder, memory=10**9)
    synthetic.save(folder, synthetic.many_experts(66, 256), shard_size=33_950_000)
    model = ggtools.open(folder)
    rows.add(f"{len(model.tensors):,} tensors in {len(model.files)} shards", folder)
    shutil.rmtree(folder)


def memory_caps(bench):
    """All of dense-25b, in sparse shards. Its times are mostly the disk's."""
    folder, file = bench.work / "synthetic", bench.work / "dense-25b.gguf"
    warm_up(bench)
    synthetic.save(folder, _dense_25b(), shard_size=5 * 10**9, sparse=True)
    table("dense-25b, 50 GB in BF16", "", "cap on address space", "time", "peak memory")
    timing = bench.convert(folder, "--quant", "q4_k_m", "--no-tokenizer", repeats=1, memory=10**9)
    row("`convert` to `q4_k_m`", "1 GB", timing, timing.memory)
    bench.out.replace(file)
    command = ggtools_command("verify", folder, file, "--threads", THREADS)
    timing = bench.time(command, memory=4 * 10**9)
    row("`verify`", "4 GB", timing, timing.memory)
    file.unlink()
    shutil.rmtree(folder)


def deepseek(bench):
    """DeepSeek-V3 as it is released, in sparse FP8 shards. The times are mostly the disk's."""
    folder = bench.work / "synthetic"
    config = {"model_type": "deepseek_v3"}
    options = "--quant", "q4_k_m", "--no-tokenizer"
    table("DeepSeek-V3 in FP8, under a cap of 1 GB", "", "weights", "time", "peak memory")
    for label, layers, more in (("Planning", 61, ["--dry-run"]), ("Converting 4 layers", 4, [])):
        settings = config | {"num_hidden_layers": layers}
        synthetic.save(folder, settings, "FP8, per block", shard_size=43 * 10**8, sparse=True)
        timing = bench.convert(folder, *options, *more, repeats=1, memory=10**9)
        row(label, f"{ggtools.size(folder).parameters / 1e9:.1f} G", timing, timing.memory)
    shutil.rmtree(folder)
