"""`quantize` and `dequantize`, judged by the gguf package."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import ggtools
from ggtools.quant.codec import ENCODABLE

TYPES = gguf.GGMLQuantizationType
VALUES = np.random.default_rng(0).standard_normal((2, 9, 512), np.float32)


def error(values, weights=1):
    return np.sqrt((np.square(values - VALUES) * weights).mean())


@pytest.mark.parametrize("name", [dtype.name for dtype in ENCODABLE])
def test_the_gguf_package_reads_what_we_write(name):
    data = ggtools.quantize(VALUES, name.lower())
    theirs = gguf.quants.dequantize(data, TYPES[name])
    np.testing.assert_allclose(ggtools.dequantize(data, TYPES[name]), theirs, 1e-6, strict=True)
    assert theirs.shape == VALUES.shape
    bits = 8 * data.nbytes / VALUES.size
    assert error(theirs) < max(3 * 2**-bits, 2**-9)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "MXFP4"])
def test_we_write_as_the_gguf_package_does_or_better(name):
    theirs = gguf.quants.quantize(VALUES, TYPES[name])
    ours = ggtools.quantize(VALUES, TYPES[name])
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert error(ggtools.dequantize(ours, name)) <= 1.001 * error(ggtools.dequantize(theirs, name))


def test_any_array_of_numbers_will_do():
    values = VALUES.astype(ml_dtypes.bfloat16).astype(np.float32)
    data = ggtools.quantize(values, "q4_k")
    for same in (values.tolist(), np.asfortranarray(values), values.astype(ml_dtypes.bfloat16)):
        np.testing.assert_array_equal(ggtools.quantize(same, "Q4_K"), data)
    many = ggtools.quantize(np.tile(values, (150, 1, 1)), "q4_k", threads=2)
    np.testing.assert_array_equal(many, np.tile(data, (150, 1, 1)))
    np.testing.assert_array_equal(ggtools.quantize(values[0, 0], "q4_k"), data[0, 0])
    flat = ggtools.dequantize(data.tobytes(), "q4_k")
    np.testing.assert_array_equal(flat, ggtools.dequantize(many, "q4_k")[-2:].ravel())
    assert ggtools.dequantize(ggtools.quantize(values[:0], "q4_k"), "q4_k").shape == (0, 9, 512)


def test_importance_lowers_the_weighted_error():
    weights = np.where(np.arange(512) % 8, 0.01, 1)
    plain, guided = (
        ggtools.dequantize(ggtools.quantize(VALUES, "q4_k", importance=each), "q4_k")
        for each in (None, weights)
    )
    assert error(guided, weights) < 0.9 * error(plain, weights)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ggtools.quantize(VALUES[..., :32], "q4_k"), "multiple of 256"),
        (lambda: ggtools.quantize(VALUES, "q4_k_m"), "unknown tensor type"),
        (lambda: ggtools.quantize(VALUES * np.nan, "q8_0"), "array holds NaN"),
        (lambda: ggtools.quantize([1e6], "f16"), "too large"),
        (lambda: ggtools.quantize([1j], "f16"), "real numbers"),
        (lambda: ggtools.quantize(1.0, "f16"), "real numbers"),
        (lambda: ggtools.quantize([[1], [1, 2]], "f16"), "NumPy can read"),
        (lambda: ggtools.quantize(VALUES, "q4_k", importance=[1]), "512 finite numbers"),
        (lambda: ggtools.dequantize(VALUES, "q4_k"), "uint8"),
        (lambda: ggtools.dequantize(bytes(100), "q4_k"), "144 bytes"),
        (lambda: ggtools.dequantize(bytes(144), "q4"), "unknown tensor type"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(ggtools.GGToolsError, match=words):
        call()
