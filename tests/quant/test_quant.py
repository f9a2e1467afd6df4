"""The kernels, judged by the gguf package's decoders."""

import os
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ggtools.dtypes import BF16, F16, F32, GGUF_DTYPES
from ggtools.errors import GGToolsError
from ggtools.quant.codec import Guidance, decode, encode, transpose
from ggtools.quant.layouts import LAYOUTS
from tests.support.oracles import dequantize

every_type = pytest.mark.parametrize("dtype", LAYOUTS, ids=str)
seeds = st.integers(0, 2**32 - 1)

# RMS error over RMS weight on normal weights: the stated bound of docs/formats.md.
TYPICAL = {
    "Q8_0": 0.006, "Q6_K": 0.019, "Q5_K": 0.038, "Q5_1": 0.037, "Q5_0": 0.044, "Q4_K": 0.075,
    "Q4_1": 0.075, "IQ4_NL": 0.079, "IQ4_XS": 0.080, "Q4_0": 0.087, "Q3_K": 0.155, "Q2_K": 0.28,
}  # fmt: skip


def round_trip(values, dtype, guidance=None):
    return dequantize(encode(values.view(np.uint8), F32, dtype, guidance), dtype)


def rms(values, axis=None):
    return np.sqrt(np.square(values, dtype=float).mean(axis=axis))


@st.composite
def awkward_rows(draw):
    shape = draw(st.integers(1, 20)), 256 * draw(st.integers(1, 2))
    random = np.random.default_rng(draw(seeds))
    values = random.normal(size=shape)
    kind = draw(
        st.sampled_from(["normal", "zeros", "constant", "one sign", "outliers", "sparse", "uneven"])
    )
    values = {
        "normal": values,
        "zeros": 0 * values,
        "constant": np.full(shape, values[0, 0]),
        "one sign": abs(values) + draw(st.sampled_from([0, 5])),
        "outliers": np.where(random.random(shape) < 0.01, 100 * values, values),
        "sparse": values * (random.random(shape) < 0.05),
        "uneven": values
        * np.repeat(10.0 ** random.integers(-4, 1, (shape[0], shape[1] // 32)), 32, axis=1),
    }[kind]
    scale = draw(st.sampled_from([1e-42, 1e-30, 1e-12, 1e-7, 1e-5, 1e-3, 0.02, 1.0, 50.0]))
    return (values * scale * draw(st.sampled_from([1, -1]))).astype(np.float32)


def test_our_type_table_is_the_gguf_packages():
    for kind in gguf.GGMLQuantizationType:
        dtype = GGUF_DTYPES[kind.value]
        assert (dtype.name, dtype.block, dtype.size) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@every_type
@given(seed=seeds, rows=st.integers(1, 35), blocks=st.integers(1, 3))
def test_any_bytes_decode_as_in_the_gguf_package(dtype, seed, rows, blocks):
    data = np.random.default_rng(seed).integers(0, 256, (rows, blocks * dtype.size), np.uint8)
    with np.errstate(invalid="ignore"):
        expected, got = dequantize(data, dtype), decode(data, dtype)
    assert np.array_equal(np.isnan(got), np.isnan(expected))
    assert np.array_equal(got.view("u4")[~np.isnan(got)], expected.view("u4")[~np.isnan(got)])


@every_type
@given(seed=seeds, scale=st.sampled_from([0.02, 1.0, 300.0]))
def test_error_on_normal_weights_is_within_the_stated_bound(dtype, seed, scale):
    values = np.random.default_rng(seed).normal(0, scale, (33, 512)).astype(np.float32)
    assert rms(round_trip(values, dtype) - values) <= TYPICAL[dtype.name] * rms(values)


@every_type
@given(values=awkward_rows(), importance=st.none() | seeds)
def test_awkward_blocks_stay_finite_and_close(dtype, values, importance):
    weights = np.ones(values.shape[1], np.float32)
    if importance is not None:
        random = np.random.default_rng(importance)
        weights = (
            10 ** random.normal(0, 2, len(weights)) * (random.random(len(weights)) < 0.9)
        ).astype("f4")
    restored = round_trip(values, dtype, None if importance is None else Guidance(weights))
    assert np.isfinite(restored).all()
    weighted = np.sqrt(np.square(restored - values, dtype=float) @ weights / weights.sum())
    # Relative to the row's peak, with a floor: float16 scales cannot follow tiny weights.
    assert (weighted <= 1.5 * TYPICAL[dtype.name] * abs(values).max(axis=1) + 1e-5).all()
    assert not restored[~values.any(axis=1)].any()


@every_type
def test_importance_moves_the_error_to_other_columns(dtype):
    random = np.random.default_rng(0)
    values = random.normal(size=(64, 512)).astype("f4")
    weights = np.exp(2 * random.normal(size=512)).astype("f4")
    plain, guided = (
        np.square(round_trip(values, dtype, g) - values).sum(axis=0) @ weights
        for g in (None, Guidance(weights))
    )
    assert guided == plain if dtype.name == "Q8_0" else guided < 0.8 * plain


@every_type
def test_bytes_depend_on_neither_the_source_type_nor_neighbouring_rows(dtype):
    values = (np.random.default_rng(1).integers(-127, 128, (37, 512)) / 256).astype(np.float32)
    expected = encode(values.view(np.uint8), F32, dtype)
    for source, kind in ((F16, np.float16), (BF16, ml_dtypes.bfloat16)):
        assert np.array_equal(encode(values.astype(kind).view(np.uint8), source, dtype), expected)
    assert np.array_equal(encode(values[5:8].view(np.uint8), F32, dtype), expected[5:8])


@pytest.mark.parametrize("dtype", [F16, BF16, F32, *LAYOUTS], ids=str)
@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "Inf"), (3.4e38, "too large")]
)
def test_values_that_cannot_be_stored_are_refused(dtype, value, word):
    values = np.ones((17, 256), np.float32)
    values[16, 200] = value
    if dtype == F32 and np.isfinite(value):
        assert encode(values.view(np.uint8), F32, dtype).tobytes() == values.tobytes()
        return
    with pytest.raises(GGToolsError, match=word):
        encode(values.view(np.uint8), F32, dtype)


@every_type
@given(exponent=st.floats(3, 12))
def test_a_large_value_is_kept_or_refused_but_never_clipped(dtype, exponent):
    values = np.ones((1, 256), np.float32)
    values[0, 3] = -(10**exponent)
    try:
        restored = round_trip(values, dtype)
    except GGToolsError:
        assert exponent > 4.8
    else:
        assert restored[0, 3] == pytest.approx(values[0, 3], rel=0.02)


@given(arrays(np.float32, st.integers(1, 70), elements=st.floats(-65504, 65504, width=32)))
def test_narrowing_rounds_to_nearest_even(values):
    for dtype, kind in ((F16, np.float16), (BF16, ml_dtypes.bfloat16)):
        assert (
            encode(values[None].view(np.uint8), F32, dtype).tobytes()
            == values.astype(kind).tobytes()
        )


def test_every_16_bit_value_and_every_tie_converts_exactly():
    patterns = np.arange(1 << 16, dtype=np.uint16)[None]
    for dtype, kind in ((F16, np.float16), (BF16, ml_dtypes.bfloat16)):
        with np.errstate(invalid="ignore"):
            expected = patterns.view(kind).astype(np.float32)
        np.testing.assert_array_equal(decode(patterns.view(np.uint8), dtype), expected)
        finite = np.sort(expected[np.isfinite(expected)]).astype(float)
        ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)[None]
        assert encode(ties.view(np.uint8), F32, dtype).tobytes() == ties.astype(kind).tobytes()
    assert encode(np.float32([[0.0123]]).view(np.uint8), F32, BF16).view("<u2") == 0x3C4A


def encode_in_new_process(**environment):
    script = (
        "import sys, numpy as np; from ggtools.quant.codec import *; from ggtools.dtypes import *;"
        "x = np.random.default_rng(0).normal(size=(20, 256)).astype('f4'); t = DTYPES['Q4_0'];"
        "print(encode(x.view('u1'), F32, t).tobytes().hex(), 'numba' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stdout.split()


def test_kernels_compile_once_and_survive_a_damaged_or_unusable_cache(tmp_path):
    cache = {"GGTOOLS_CACHE": str(tmp_path / "cache")}
    data, compiled = encode_in_new_process(**cache)
    (stored,) = (tmp_path / "cache").glob("*/*")  # Only the kernel that was needed.
    assert compiled == "True"
    assert encode_in_new_process(**cache) == [data, "False"]
    stored.write_bytes(stored.read_bytes()[:-9])
    assert encode_in_new_process(**cache) == [data, "True"]
    assert encode_in_new_process(GGTOOLS_CACHE=str(stored / "not a folder")) == [data, "True"]


@pytest.mark.parametrize("item", ["u1", "u2", "u4"])
@pytest.mark.parametrize("shape", [(3, 6), (16, 32), (70, 138)])
@pytest.mark.parametrize("parity", [None, 0, 1])
def test_a_transpose_of_all_or_of_alternate_columns_is_numpys(item, shape, parity):
    matrix = np.random.default_rng(0).integers(60000, size=shape).astype(item)
    expected = matrix.T if parity is None else matrix.T[parity::2]
    wider = np.zeros((len(expected), expected.shape[1] + 3), matrix.dtype)
    transpose(matrix, wider[:, 1:-2], parity)
    np.testing.assert_array_equal(wider, np.pad(expected, ((0, 0), (1, 2))))
