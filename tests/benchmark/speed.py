"""Conversion speed, beside convert_hf_to_gguf.py and llama-quantize."""

import json
import shutil
import sys
import tempfile
import timeit
from functools import partial

import gguf
import numpy as np

import ggtools
from ggtools.dtypes import F32
from ggtools.quant.codec import decode, encode
from ggtools.quant.layouts import LAYOUTS
from ggtools.quant.mixes import MIXES
from tests.benchmark import synthetic
from tests.benchmark.harness import LARGE, THREADS, USUAL_MIXES, Timing, ggtools_command, row, table
from tests.support import oracles
from tests.support.files import change_json
from tests.support.places import SAMPLES


def warm_up(bench, *paths):
    """Compile every kernel, and bring the files into the page cache."""
    ggtools.convert(
        SAMPLES / "mini-llama", bench.scratch / "{quant}.gguf", list(MIXES), verify=True, force=True
    )
    for path in paths:
        bench.floor(path, 0)


def headline(bench):
    folder, lossless = bench.folder(LARGE), bench.lossless(LARGE)
    weights = folder / "model.safetensors"
    warm_up(bench, weights, lossless)
    first_step = min(
        (bench.their_conversion(LARGE, outtype) for outtype in ("f16", "bf16")),
        key=lambda timing: timing.seconds,
    )
    second_step = bench.quantize(lossless, "q4_k_m")
    route, theirs = first_step + second_step, bench.out.replace(bench.their_path(LARGE, "q4_k_m"))
    their_types, their_size = oracles.tensor_types(theirs), theirs.stat().st_size

    table(
        f"{LARGE} to q4_k_m",
        "",
        "ggtools",
        "peak memory",
        "llama.cpp",
        "its memory",
        "times faster",
    )
    with tempfile.TemporaryDirectory() as cache:
        cold = bench.convert(
            folder, "--quant", "q4_k_m", repeats=1, environment={"GGTOOLS_CACHE": cache}
        )
    bench.floor(weights, 0)
    norms = bench.convert(folder, "--quant", "q4_k_m", "--calibrate", "norms", repeats=5)
    from_gguf = bench.convert(lossless, "--quant", "q4_k_m")
    ours = bench.convert(folder, "--quant", "q4_k_m", repeats=5)
    file = bench.out.replace(bench.work / "ours.gguf")
    check = bench.time(ggtools_command("verify", folder, file, "--threads", THREADS), 3)
    for label, timing, peer in (
        ("Folder to `q4_k_m`", ours, route),
        ("The same with `--calibrate norms`", norms, route),
        ("The first run ever, compiling included", cold, route),
        ("GGUF to `q4_k_m`, against llama-quantize alone", from_gguf, second_step),
        ("`verify`, against convert_hf_to_gguf.py alone", check, first_step),
    ):
        row(label, timing, timing.memory, peer, peer.memory, timing.against(peer))
    two, one = (
        bench.api(partial(ggtools.convert, folder, bench.out, "q4_k_m", threads=n), 5)
        for n in (THREADS, 1)
    )
    print(
        f"\nSame types: {oracles.tensor_types(file) == their_types}. Size "
        f"{file.stat().st_size:,} against {their_size:,}."
    )
    print(f"Python API: {two} on two threads, {one} on one: {two.against(one)} times faster.")
    print(f"Identical bytes: {bench.out.read_bytes() == file.read_bytes()}.")
    file.unlink()


def mixes(bench):
    folder, lossless = bench.folder(LARGE), bench.lossless(LARGE)
    weights, imatrix = folder / "model.safetensors", bench.imatrix(LARGE, 32)
    warm_up(bench, weights, lossless)
    direct = {
        outtype: bench.their_conversion(LARGE, outtype) for outtype in ("f16", "bf16", "q8_0")
    }
    first_step = min(direct["f16"], direct["bf16"], key=lambda timing: timing.seconds)
    table(
        f"{LARGE} to every mix",
        "mix",
        "ggtools",
        "floor",
        "llama.cpp",
        "times faster",
        "with an imatrix",
        "llama.cpp",
        "times faster",
    )
    for mix in (name for name in USUAL_MIXES if name != "f32"):
        cells = []
        for importance in (None, imatrix)[: 2 if "k" in mix or "iq" in mix else 1]:
            ours = bench.convert(
                folder, "--quant", mix, *["--imatrix", importance] * bool(importance)
            )
            floor = [] if importance else [bench.floor(weights, bench.out.stat().st_size)]
            routes = [direct[mix]] if mix in direct else []
            if "f16" not in mix:
                routes.append(first_step + bench.quantize(lossless, mix, importance))
            peer = min(routes, key=lambda timing: timing.seconds)
            cells += [ours, *floor, peer, ours.against(peer)]
        row(f"`{mix}`", *cells, *[""] * (7 - len(cells)))


def small_models(bench):
    experts = synthetic.save(
        bench.work / "experts", synthetic.many_experts(8, 128), tokenizer_from=bench.folder(LARGE)
    )
    folders = {name: bench.folder(name) for name in ("SmolLM2-135M", "GPT-2")} | {
        "3,072 small experts": experts
    }
    warm_up(bench, *(folder / "model.safetensors" for folder in folders.values()))
    bench.their_conversion("SmolLM2-135M")  # Brings torch into the page cache.
    table(
        "Smaller models to q4_k_m", "model", "ggtools", "with `norms`", "llama.cpp", "times faster"
    )
    for name, folder in folders.items():
        norms = bench.convert(folder, "--quant", "q4_k_m", "--calibrate", "norms", repeats=5)
        ours = bench.convert(folder, "--quant", "q4_k_m", repeats=5)
        first_step = (
            bench.time(oracles.converter_command(folder, bench.out, "bf16"))
            if folder == experts
            else bench.their_conversion(name)
        )
        lossless = bench.out.replace(bench.work / "step.gguf")
        peer = first_step + bench.quantize(lossless, "q4_k_m")
        lossless.unlink()
        row(name, ours, norms, peer, ours.against(peer))

    def cell(command, call):
        return (
            f"{bench.time(ggtools_command(*command, '--threads', THREADS)).seconds:.2f} / "
            f"{bench.api(call, 1).seconds:.2f}"
        )

    table("Seconds through the command / the Python API", "", *folders)
    for mix in ("f16", "q8_0", "q4_k_m", "iq4_xs", "q2_k"):
        row(
            f"`{mix}`",
            *(
                cell(
                    ["convert", f, bench.out, "--quant", mix],
                    partial(ggtools.convert, f, bench.out, mix, threads=THREADS),
                )
                for f in folders.values()
            ),
        )
    files = {
        f: ggtools.convert(f, bench.work / f"small-{i}.gguf", "q4_k_m", force=True).files[0].path
        for i, f in enumerate(folders.values())
    }
    row("`dump`", *(cell(["dump", file], partial(ggtools.dump, file)) for file in files.values()))
    row(
        "`verify`",
        *(
            cell(["verify", f, file], partial(ggtools.verify, f, file, threads=THREADS))
            for f, file in files.items()
        ),
    )
    shutil.rmtree(experts)


def large_vocabulary(bench):
    """Llama 3's vocabulary and merges, twice over."""
    source = ggtools.open(oracles.llama_cpp_source() / "models" / "ggml-vocab-llama-bpe.gguf")
    tokens = source.get("tokenizer.ggml.tokens")[:128_000]
    merges = source.get("tokenizer.ggml.merges")
    other = {ord(c): 0x400 + ord(c) for token in tokens for c in token}
    tokens, merges = (
        [*items, *(item.translate(other) for item in items)] for items in (tokens, merges)
    )
    config = json.loads((SAMPLES / "tiny-llama" / "config.json").read_text()) | {
        "vocab_size": len(tokens)
    }
    folder = synthetic.save(
        bench.work / "vocabulary", config, tokenizer_from=SAMPLES / "mini-llama"
    )
    model = {
        "vocab": {token: i for i, token in enumerate(tokens)},
        "merges": [merge.split(" ") for merge in merges],
    }
    change_json(folder / "tokenizer.json", lambda t: t["model"].update(model), added_tokens=[])
    change_json(folder / "tokenizer_config.json", bos_token=None, eos_token="!")
    with_it, without = bench.convert(folder), bench.convert(folder, "--no-tokenizer")
    print(
        f"\nA vocabulary of {len(tokens):,} tokens and {len(merges):,} merges adds "
        f"{Timing(with_it.seconds - without.seconds)}; peak {with_it.memory}."
    )
    shutil.rmtree(folder)


def reading(bench):
    vocabulary = oracles.llama_cpp_source() / "models" / "ggml-vocab-llama-bpe.gguf"
    ours = bench.time(ggtools_command("dump", vocabulary), 5)
    peer = bench.time([sys.executable, "-m", "gguf.scripts.gguf_dump", vocabulary])
    print(
        f"\n`dump` of Llama 3's vocabulary: {ours} in {ours.memory}; gguf-dump {peer} in "
        f"{peer.memory}: {ours.against(peer)} times faster."
    )
    large_vocabulary(bench)

    table(
        "Kernels on one core, million weights a second",
        "type",
        "encode",
        "decode",
        "`gguf.quants.dequantize`",
        "times faster",
    )
    values = np.random.default_rng(0).normal(0, 0.02, (256, 2048)).astype(np.float32).view(np.uint8)
    for dtype in LAYOUTS:
        data = encode(values, F32, dtype)
        calls = (
            partial(encode, values, F32, dtype),
            partial(decode, data, dtype),
            partial(gguf.quants.dequantize, data, gguf.GGMLQuantizationType[dtype.name]),
        )
        rates = [
            values.size / 4e6 / np.median(timeit.repeat(call, number=1, repeat=41))
            for call in calls
        ]
        row(dtype, *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[2]:.1f}")
