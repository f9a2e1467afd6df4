"""Both containers, judged by the gguf and safetensors packages."""

import json
import struct
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from safetensors.numpy import load_file, save_file

import ggtools
from ggtools.formats.checkpoint import Strings, plain
from ggtools.formats.gguf import encode_value
from tests.support.files import assert_refused, cli, write_gguf
from tests.support.raw_gguf import array_key, text

KINDS = {
    "u1": "UINT8", "i1": "INT8", "u2": "UINT16", "i2": "INT16", "u4": "UINT32", "i4": "INT32",
    "u8": "UINT64", "i8": "INT64", "f4": "FLOAT32", "f8": "FLOAT64", "b1": "BOOL",
}  # fmt: skip
# Names that a container gives a meaning, and so a type, of its own.
RESERVED = ("GGUF", "general.", "split.", "__metadata__")
names = st.text(min_size=1, max_size=12).filter(lambda name: not name.startswith(RESERVED))
dtypes = st.sampled_from([np.dtype(kind) for kind in KINDS])
number_arrays = npst.arrays(dtypes, st.integers(1, 5), elements={"allow_nan": False})
values = (
    st.text()
    | number_arrays
    | number_arrays.map(lambda a: a[0])
    | st.lists(st.text(), min_size=1).map(Strings.of)
)
weights = npst.arrays(
    np.float32, npst.array_shapes(max_dims=4, max_side=3), elements=st.floats(-9, 9, width=32)
)


def for_their_writer(value):
    types = gguf.GGUFValueType
    if isinstance(value, str | Strings):
        return plain(value), [types.STRING] if isinstance(value, str) else [
            types.ARRAY,
            types.STRING,
        ]
    return value.tolist(), [*[types.ARRAY] * value.ndim, types[KINDS[value.dtype.str[1:]]]]


@given(
    metadata=st.dictionaries(names, values, max_size=6),
    tensors=st.dictionaries(names, weights, min_size=1, max_size=3),
    alignment=st.sampled_from([None, 8, 64]),
)
def test_our_gguf_equals_the_gguf_packages_byte_for_byte_and_reads_back(
    tmp_path, metadata, tensors, alignment
):
    metadata = (
        {"general.architecture": "x"}
        | metadata
        | ({"general.alignment": np.uint32(alignment)} if alignment else {})
    )
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    ggtools.save(ours, tensors, metadata, force=True)
    write_gguf(
        theirs,
        {k: for_their_writer(v) for k, v in metadata.items()},
        {n: (t, None) for n, t in tensors.items()},
    )
    assert ours.read_bytes() == theirs.read_bytes()
    opened = ggtools.open(theirs)
    assert {k: encode_value(v) for k, v in opened.metadata.items()} == {
        k: encode_value(v) for k, v in metadata.items()
    }
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(ggtools.read(opened, name), tensor, strict=True)


def test_nested_empty_and_non_utf8_values_round_trip(out):
    metadata = {
        "a": [np.uint8([1, 2]), [Strings.of(["x"])], []],
        "b": Strings.of([]),
        "c": np.int16([]),
        "d": "\udcff",
    }
    ggtools.save(out, {}, metadata)
    assert {k: ggtools.open(out).get(k) for k in metadata} == {
        "a": [[1, 2], [["x"]], []],
        "b": [],
        "c": [],
        "d": "\udcff",
    }
    assert set(metadata) <= set(gguf.GGUFReader(out).fields)


any_tensors = npst.arrays(
    dtypes | st.just(np.dtype("f2")),
    npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)


@given(
    tensors=st.dictionaries(names, any_tensors, max_size=4),
    metadata=st.dictionaries(names, st.text(), max_size=3),
)
def test_safetensors_pass_through_us_unchanged(tmp_path, tensors, metadata):
    theirs, ours = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"
    save_file(tensors, theirs, metadata or None)
    opened = ggtools.open(theirs)
    ggtools.save(ours, opened.tensors, opened.metadata, force=True)
    with safetensors.safe_open(ours, "np") as file:
        assert (file.metadata() or {}) == metadata
    loaded = load_file(ours)
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (loaded[name].shape, loaded[name].dtype, loaded[name].tobytes()) == (
            tensor.shape,
            tensor.dtype,
            tensor.tobytes(),
        )
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(ggtools.read(opened, name), tensor.astype(np.float32))


def test_saving_as_bf16_and_reading_rows(tmp_path):
    values = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)
    ggtools.save(tmp_path / "a.safetensors", {"w": values}, types={"w": "bf16"})
    expected = values.astype(ml_dtypes.bfloat16)
    assert load_file(tmp_path / "a.safetensors")["w"].tobytes() == expected.tobytes()
    for rows in (slice(2, 7, 2), slice(None, None, -3), slice(4, 4)):
        got = ggtools.read(ggtools.open(tmp_path / "a.safetensors"), "w", rows)
        np.testing.assert_array_equal(got, expected[rows].astype(np.float32))


def gguf_bytes(
    version=3, tensor_count=2, key_count=1, key=None, second=(b"b", [8], 0, 32), tail=64
):
    key = key or text(b"general.alignment") + struct.pack("<II", 4, 32)
    data = b"GGUF" + struct.pack("<IQQ", version, tensor_count, key_count) + key
    for name, dimensions, kind, offset in ((b"a", [8], 0, 0), second):
        data += text(name) + struct.pack(
            f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset
        )
    return data + bytes(-len(data) % 32 + tail)


MALFORMED_GGUF = {
    "magic": b"GGML" + gguf_bytes()[4:],
    "version": gguf_bytes(version=1),
    "little-endian": gguf_bytes(version=3 << 24),
    "tensor count": gguf_bytes(tensor_count=2**60),
    "key count": gguf_bytes(key_count=2**60),
    "name of key 0": gguf_bytes(key=struct.pack("<Q", 2**60)),
    "strings; the limit": gguf_bytes(key=array_key(8, 2**60)),
    "key k needs": gguf_bytes(key=array_key(4, 2**60)),
    "key k needs 9,223": gguf_bytes(key=array_key(8, 2) + struct.pack("<Q", 2**63)),
    "nests past": gguf_bytes(key=array_key(9, 1) + struct.pack("<IQ", 9, 1) * 50),
    "unknown value type": gguf_bytes(key=array_key(99, 1)),
    "general.alignment must": gguf_bytes(key=text(b"general.alignment") + struct.pack("<II", 4, 0)),
    "alignment must be a UINT32": gguf_bytes(
        key=text(b"general.alignment") + struct.pack("<I", 8) + text(b"32")
    ),
    "split.count is not an integer": gguf_bytes(
        key=text(b"split.count") + struct.pack("<I", 8) + text(b"")
    ),
    "zero dimension": gguf_bytes(second=(b"b", [0], 0, 32)),
    "5 dimensions": gguf_bytes(second=(b"b", [1] * 5, 0, 32)),
    "tensor a appears twice": gguf_bytes(second=(b"a", [8], 0, 32)),
    "overlaps": gguf_bytes(second=(b"b", [8], 0, 0)),
    "unknown type 77": gguf_bytes(second=(b"b", [8], 77, 32)),
    "do not divide": gguf_bytes(second=(b"b", [8], 12, 32)),
    "tensor b ends at byte": gguf_bytes(second=(b"b", [2**62, 2**62], 0, 32)),
    "truncated": gguf_bytes(tail=60),
    "the file has 30": gguf_bytes()[:30],
    "the file has 0": b"",
}


@pytest.mark.parametrize("cause", MALFORMED_GGUF)
def test_a_malformed_gguf_is_refused_in_little_memory(out, cause):
    out.write_bytes(gguf_bytes(tail=100))
    assert cli("dump", out).status == 0  # Padding after the last tensor is fine.
    out.write_bytes(MALFORMED_GGUF[cause])
    tracemalloc.start()
    try:
        assert_refused(cli("dump", out), cause)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def safetensors_bytes(entry=None, header=None, data=8):
    header = (
        header
        or json.dumps(
            {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | (entry or {})}
        ).encode()
    )
    return text(header) + bytes(data)


MALFORMED_SAFETENSORS = {
    "0 bytes": b"",
    "the limit is": struct.pack("<Q", 2**60) + b"{}",
    "header needs": safetensors_bytes()[:20],
    "not valid JSON": safetensors_bytes(header=b"{oops"),
    "nested too deeply": safetensors_bytes(header=b"[" * 100_000),
    "JSON object": safetensors_bytes(header=b"[]"),
    "strings to strings": safetensors_bytes(header=b'{"__metadata__": {"a": 1}}'),
    "unknown dtype": safetensors_bytes({"dtype": "F7"}),
    "malformed shape": safetensors_bytes({"shape": [-2]}),
    "8 bytes for F32 [3]": safetensors_bytes({"shape": [3]}),
    "gap": safetensors_bytes({"data_offsets": [4, 12]}, data=12),
    "truncated": safetensors_bytes(data=7),
    "too long": safetensors_bytes(data=9),
}


@pytest.mark.parametrize("cause", MALFORMED_SAFETENSORS)
def test_what_the_safetensors_package_rejects_we_refuse(tmp_path, cause):
    path = tmp_path / "w.safetensors"
    path.write_bytes(MALFORMED_SAFETENSORS[cause])
    with pytest.raises(safetensors.SafetensorError):
        load_file(path)
    assert_refused(cli("dump", path), cause)


def test_dump_reads_only_the_header_and_shortens_arrays(out, monkeypatch):
    from ggtools.dtypes import F32
    from ggtools.files import LocalFile
    from ggtools.formats.gguf import layout

    tokens = Strings.of(f"token{i}" for i in range(150_000))
    header, _, size = layout(
        {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": tokens},
        {"w": ((1 << 15, 1 << 15), F32)},
    )
    with open(out, "wb") as file:
        file.write(header)
        file.truncate(size)
    counts, read = [], LocalFile.read
    monkeypatch.setattr(
        LocalFile, "read", lambda self, at, count: counts.append(count) or read(self, at, count)
    )
    result = cli("dump", out)
    assert sum(counts) < 2 * len(header)
    assert "(150,000 items)" in result.out
    assert "token9" not in result.out
    assert len(cli("dump", out, "--key", "tokenizer.ggml.tokens").json) == 150_000
