"""Input past a stated limit is refused by name, under a memory cap."""

import json
import os
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggtools import GGToolsError, jsontext
from tests.support.places import SAMPLES
from tests.support.raw_gguf import array_key, text

CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (500_000_000, 500_000_000))
from ggtools.cli import main
main()
"""
TOO_DEEP = b"[" * 64 + b"]" * 64


def gguf(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


# The start of each file. Zeros follow, so that only the limit is in its way.
PAST_A_LIMIT = {
    "keys.gguf": ("65,536", lambda: gguf(0, 2**16 + 1)),
    "tensors.gguf": ("131,072", lambda: gguf(2**17 + 1, 0)),
    "strings.gguf": ("4,194,304", lambda: gguf(0, 1) + array_key(8, 2**22 + 1)),
    "header.gguf": ("134,217,728", lambda: gguf(0, 1) + array_key(0, 2**27)),
    "arrays.gguf": ("65,536 arrays", lambda: gguf(0, 1) + array_key(9, 2**16 + 1)),
    "header.safetensors": ("100,000,000", lambda: struct.pack("<Q", 10**8 + 1)),
    "late.safetensors": ("too deeply", lambda: text(b'{"%b":%b}' % (b"a" * 9 * 10**7, TOO_DEEP))),
    "in-a-list.safetensors": (
        "too deeply",
        lambda: text(b'{"a":[%b%b]}' % (b"0," * 10**6, TOO_DEEP)),
    ),
    "items.safetensors": ("4,194,304", lambda: text(b'{"a":[%b0]}' % (b"[]," * 3 * 10**7))),
    "entries.dat": ("131,072", lambda: struct.pack("<i", 2**17 + 1)),
    "name.dat": ("4,096", lambda: struct.pack("<ii", 1, 9 * 10**8)),
}


@pytest.mark.skipif(sys.platform != "linux", reason="uses a cap on address space")
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_the_limit_is_named_before_memory_runs_out(name, out):
    (words, start), path = PAST_A_LIMIT[name], out.with_name(name)
    path.write_bytes(start())
    os.truncate(path, 10**9)
    arguments = ["dump", path]
    if name.endswith(".dat"):
        arguments = ["convert", SAMPLES / "mini-llama", out, "--quant", "q4_k", "--imatrix", path]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True, check=False
    )
    path.unlink()
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr


tricky = st.text('[]{},"\\a\u225b\n')


@given(
    st.dictionaries(tricky, tricky),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(1, 9),
)
def test_brackets_and_quotes_in_strings_do_not_count(strings, encoding, piece):
    def parsed(value):
        return jsontext.parse_json(json.dumps(value, ensure_ascii=False).encode(encoding), "it")

    deepest = strings
    for _ in range(jsontext.MAX_DEPTH - 2):
        deepest = [deepest]
    value = {"before": strings, "deepest": deepest}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "_PIECE", piece)
        assert parsed(value) == value
        with pytest.raises(GGToolsError, match="too deeply"):
            parsed(value | {"deepest": [deepest]})
