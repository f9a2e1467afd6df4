"""Mutates good files and feeds them to our parsers. Only GGToolsError may come out.

    python -m tests.fuzz gguf|safetensors|imatrix SECONDS

tests/formats/test_fuzz.py runs a short, seeded version of the same.
"""

import contextlib
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import ggtools
from ggtools.cli.terminal import _as_json
from ggtools.files import LocalFile
from ggtools.formats import imatrix
from ggtools.formats.checkpoint import Strings
from tests.support.places import SAMPLES

NUMBERS = [
    0,
    1,
    2,
    3,
    7,
    8,
    9,
    12,
    31,
    32,
    255,
    256,
    2**16,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**60,
    2**63,
    2**64 - 1,
]
JSON = [
    b"null",
    b"true",
    b"-1",
    b"1e999",
    b"0",
    b"[]",
    b"{}",
    b'""',
    b"[[",
    b'"F4"',
    b"9" * 20,
    b'"\\ud800"',
]
pieces = st.one_of(
    st.binary(min_size=1, max_size=4),
    st.sampled_from([struct.pack("<Q", n)[:width] for n in NUMBERS for width in (1, 4, 8)]),
    st.sampled_from(JSON),
)
mutations = st.lists(
    st.tuples(
        st.sampled_from(["over", "over", "over", "insert", "delete", "cut"]),
        st.integers(0, 2**20),
        pieces,
    ),
    min_size=1,
    max_size=4,
)


def good_files(kind, folder):
    """Each file's bytes, and how many of them are header."""
    tiny, path = SAMPLES / "tiny-llama", folder / f"good.{kind}"
    if kind == "safetensors":
        data = (tiny / "model.safetensors").read_bytes()
        return [(data, 8 + struct.unpack_from("<Q", data)[0])]
    if kind == "imatrix":
        entry = imatrix.Importance(np.ones((2, 4), np.float32), np.ones(2, np.float32))
        metadata, tensors = imatrix.contents({"a.weight": entry, "b.weight": entry}, "text", 1, 8)
        ggtools.save(path, tensors, metadata, force=True)
        legacy = struct.pack("<ii8sii4f", 1, 8, b"a.weight", 2, 4, 1, 2, 3, 4)
        return [(data, len(data)) for data in (path.read_bytes(), legacy)]
    ggtools.convert(tiny, folder / "tiny.gguf", tokenizer=False, force=True)
    model = ggtools.open(folder / "tiny.gguf")
    extra = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": Strings.of("abcdefghijklmnopqrstuvwx"),
        "tokenizer.ggml.merges": Strings.of(["a b"]),
        "tokenizer.ggml.token_type": np.ones(24, np.int32),
        "tokenizer.ggml.eos_token_id": np.uint32(2),
        "general.alignment": np.uint32(32),
        "nested": [np.uint8([1]), [Strings.of("x")]],
    }
    ggtools.save(path, model.tensors, model.metadata | extra, force=True)
    return [(path.read_bytes(), next(iter(ggtools.open(path).tensors.values())).offset)]


def mutate(data, header, changes, is_json):
    body, data = data[header:], bytearray(data[:header])
    for action, place, piece in changes:
        at = place % (len(data) + 1)
        if action == "cut":
            data, body = data[:at], b""
        else:
            data[at : at + len(piece) * (action != "insert")] = piece * (action != "delete")
    if is_json and len(data) != header and len(data) > 8:  # Keep the length true, to get past it.
        data[:8] = struct.pack("<Q", len(data) - 8)
    return bytes(data) + body


def check(kind, path):
    with contextlib.suppress(ggtools.GGToolsError):
        if kind == "imatrix":
            for entry in imatrix.read(LocalFile.at(path)).values():
                assert np.isfinite(entry.means()).all()
        else:
            _as_json(ggtools.dump(path, stats=True, threads=1))


def fuzz(kind, folder, examples, number=0):
    good, path = good_files(kind, folder), folder / f"mutant.{kind}"

    @seed(number)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, len(good) - 1), mutations)
    def run(index, changes):
        path.write_bytes(mutate(*good[index], changes, kind == "safetensors"))
        check(kind, path)

    run()


if __name__ == "__main__":
    end, rounds = time.monotonic() + float(sys.argv[2]), 0
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < end:
            rounds += 1
            fuzz(sys.argv[1], Path(scratch), 1000, rounds)
    print(f"{sys.argv[1]}: {1000 * rounds:,} mutants, no stray exception")
