"""Times whole processes, and keeps the files that several sections share."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import ggtools
from ggtools.quant.mixes import MIXES
from tests.support import oracles

THREADS = 2
KL_CHUNKS = 8
MODELS = {
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
}
LARGE = "SmolLM2-1.7B"
LOW_BIT_MIXES = [name for name in MIXES if re.match("iq[123]|q2_k_s", name)]
USUAL_MIXES = [
    name
    for name, mix in MIXES.items()
    if name not in (*LOW_BIT_MIXES, "mxfp4_moe") and mix.embedding is None
]
"""Those that llama-quantize makes of a dense model by name alone."""

# A small parent, because a child's peak memory starts from its parent's.
_LAUNCHER = """
import json, resource, subprocess, sys, time
memory, command = json.loads(sys.argv[1])
if memory:
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
began = time.perf_counter()
status = subprocess.call(command, stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - began
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024]))
sys.exit(status)
"""
_FLOOR = """
import sys
buffer, left = memoryview(bytearray(1 << 20)), int(sys.argv[3])
with open(sys.argv[1], "rb", 0) as source, open(sys.argv[2], "wb", 0) as out:
    while source.readinto(buffer):
        pass
    while left > 0:
        left -= out.write(buffer[:left])
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak: int = 0

    def __add__(self, other):
        return Timing(self.seconds + other.seconds, max(self.peak, other.peak))

    def __str__(self):
        return f"{self.seconds:.{2 if self.seconds < 10 else 1}f} s"

    @property
    def memory(self):
        return f"{self.peak / 1e6:,.0f} MB"

    def against(self, peer):
        return f"{peer.seconds / self.seconds:.1f}"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    print("|" + "---|" * len(columns))


def ggtools_command(*arguments):
    return [sys.executable, "-m", "ggtools", *arguments]


class Bench:
    def __init__(self, work, calibration_text, evaluation_text):
        self.work = work
        self.calibration_text, self.evaluation_text = calibration_text, evaluation_text
        self.scratch = work / "scratch"
        self.out = self.scratch / "out.gguf"
        self.clear()

    def clear(self):
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)

    def time(self, command, repeats=1, memory=None, environment=None):
        """The median run. Each starts with an empty scratch folder; the last one's output stays."""
        runs, job = [], json.dumps([memory, list(map(str, command))])
        for _ in range(repeats):
            self.clear()
            done = subprocess.run(
                [sys.executable, "-S", "-c", _LAUNCHER, job],
                env=os.environ | (environment or {}),
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
            assert done.returncode == 0, done.stderr[-2000:]
            runs.append(Timing(*json.loads(done.stdout)))
        middle = statistics.median_low(run.seconds for run in runs)
        return Timing(middle, max(run.peak for run in runs))

    def convert(self, source, *options, repeats=3, threads=THREADS, **more):
        return self.time(
            ggtools_command("convert", source, self.out, "--threads", threads, *options),
            repeats,
            **more,
        )

    def api(self, call, repeats=3):
        """A call in this process, where imports are already paid for."""
        runs = []
        for _ in range(repeats):
            self.clear()
            began = time.perf_counter()
            call()
            runs.append(time.perf_counter() - began)
        return Timing(statistics.median_low(runs))

    def floor(self, source, size):
        """One thread reading the source and writing `size` bytes."""
        return self.time([sys.executable, "-S", "-c", _FLOOR, source, self.out, size], 3)

    def quantize(self, source, mix, imatrix=None, **more):
        options = ["--imatrix", imatrix] * bool(imatrix)
        return self.time(
            [oracles.program("llama-quantize"), *options, source, self.out, mix, THREADS], **more
        )

    def keep(self, name, make):
        """A file in the work folder, made as `out` unless an earlier run left it."""
        path = self.work / name
        if not path.exists():
            make()
            self.out.rename(path)
            os.sync()
        return path

    def folder(self, model):
        return oracles.hub_model(MODELS[model])

    def folder_for_peer(self, model):
        """convert_hf_to_gguf.py fails on GPT-2's mask buffers, so it gets a copy without them."""
        if model != "GPT-2":
            return self.folder(model)
        copy = self.work / "gpt2-without-masks"
        if not copy.exists():
            shutil.copytree(
                self.folder(model), copy, ignore=shutil.ignore_patterns("*.safetensors")
            )
            tensors = {
                n: t
                for n, t in ggtools.open(self.folder(model)).tensors.items()
                if not n.endswith(".attn.bias")
            }
            ggtools.save(copy / "model.safetensors", tensors, {"format": "pt"})
        return copy

    def their_conversion(self, model, outtype=None):
        outtype = outtype or ("f32" if model == "GPT-2" else "bf16")
        return self.time(oracles.converter_command(self.folder_for_peer(model), self.out, outtype))

    def lossless(self, model):
        return self.keep(f"{model}.gguf", lambda: self.their_conversion(model))

    def run_imatrix(self, model, chunks, length=512):
        options = [
            "-f",
            self.calibration_text,
            "-c",
            length,
            "--chunks",
            chunks,
            "-t",
            THREADS,
            "--no-ppl",
        ]
        return self.time(
            [oracles.program("llama-imatrix"), "-m", self.lossless(model), *options, "-o", self.out]
        )

    def imatrix(self, model, chunks):
        return self.keep(f"{model}-imatrix-{chunks}.gguf", lambda: self.run_imatrix(model, chunks))

    def their_path(self, model, mix, chunks=0):
        return self.work / f"{model}-{mix}-{chunks}.gguf"

    def their_quant(self, model, mix, chunks=0):
        source, imatrix = self.lossless(model), chunks and self.imatrix(model, chunks)
        name = self.their_path(model, mix, chunks).name
        return self.keep(name, lambda: self.quantize(source, mix, imatrix))

    def kl(self, model, file, text=None, activations="8-bit"):
        """By llama-perplexity. The figures of files that are kept are kept too.

        conda-forge's build hands a batch to BLAS in float32. Ours, which has no BLAS, rounds the
        activations to 8 bits, as either does when it generates.
        """
        judge = {"float": oracles.older_program, "8-bit": oracles.program}[activations](
            "llama-perplexity"
        )
        text = Path(text or self.evaluation_text)
        base = self.work / f"{model}-{text.stem}-{activations}.kld"
        record = file.with_name(f"{file.name}.{text.stem}-{activations}.json")
        command = [judge, "-c", 512, "-t", THREADS, "--kl-divergence-base", base]
        if not base.exists():
            oracles.run(*command, "-m", self.lossless(model), "-f", text, "--chunks", KL_CHUNKS)
        if not record.exists() or record.stat().st_mtime < file.stat().st_mtime:
            done = oracles.run(*command, "-m", file, "--kl-divergence")
            figures = re.search(r"Mean +KLD: +(\S+) . +(\S+)", (done.stdout + done.stderr).decode())
            record.write_text(json.dumps([float(figure) for figure in figures.groups()]))
        return tuple(json.loads(record.read_text()))
