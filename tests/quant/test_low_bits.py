"""The codebook types and MXFP4, judged by the gguf package's decoders and by llama-quantize."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggtools
from ggtools.calibration.feedback import Feedback
from ggtools.dtypes import BF16, F16, F32, MXFP4
from ggtools.errors import GGToolsError
from ggtools.quant.codec import Guidance, decode, encode
from ggtools.quant.layouts import CODEBOOK_LAYOUTS
from ggtools.quant.product import Inputs
from tests.quant.test_mixes import their_imatrix
from tests.quant.test_quant import awkward_rows, rms, round_trip, seeds
from tests.support import oracles
from tests.support.logits import assert_runs_as_in_llama_cpp
from tests.support.oracles import dequantize
from tests.support.places import MINI

every_codebook = pytest.mark.parametrize("dtype", CODEBOOK_LAYOUTS, ids=str)
every_type = pytest.mark.parametrize("dtype", [*CODEBOOK_LAYOUTS, MXFP4], ids=str)

# RMS error over RMS weight on normal weights: the stated bound of docs/formats.md.
TYPICAL = {
    "MXFP4": 0.12,
    "IQ3_S": 0.14,
    "IQ3_XXS": 0.19,
    "IQ2_S": 0.25,
    "IQ2_XS": 0.30,
    "IQ2_XXS": 0.34,
    "IQ1_M": 0.43,
    "IQ1_S": 0.47,
}
UP = "blk.1.ffn_up.weight"


@every_codebook
@given(seed=seeds, rows=st.integers(1, 35), blocks=st.integers(1, 3))
def test_any_bytes_decode_as_in_the_gguf_package(dtype, seed, rows, blocks):
    data = np.random.default_rng(seed).integers(0, 256, (rows, blocks * dtype.size), np.uint8)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(decode(data, dtype), dequantize(data, dtype))


@every_codebook
def test_stored_rows_multiply_as_their_values_do(dtype):
    random = np.random.default_rng(0)
    data = encode(random.normal(size=(37, 512)).astype("f4").view(np.uint8), F32, dtype)
    x = random.normal(size=(5, 512)).astype("f4")
    expected = x @ dequantize(data, dtype).T
    np.testing.assert_allclose(Inputs(x).times(data, dtype), expected, atol=1e-3)


@every_type
@given(seed=seeds, scale=st.sampled_from([0.002, 0.02, 1.0, 300.0]))
def test_error_on_normal_weights_is_within_the_stated_bound(dtype, seed, scale):
    values = np.random.default_rng(seed).normal(0, scale, (33, 512)).astype(np.float32)
    assert rms(round_trip(values, dtype) - values) <= TYPICAL[dtype.name] * rms(values)


@every_type
@given(values=awkward_rows(), importance=st.none() | seeds)
def test_awkward_blocks_stay_finite_and_close(dtype, values, importance):
    weights = np.ones(values.shape[1], np.float32)
    if importance is not None:
        random = np.random.default_rng(importance)
        weights *= 10 ** random.normal(0, 2, len(weights)) * (random.random(len(weights)) < 0.9)
    restored = round_trip(values, dtype, None if importance is None else Guidance(weights))
    assert np.isfinite(restored).all()
    weighted = np.sqrt(np.square(restored - values, dtype=float) @ weights / weights.sum())
    # Relative to the row's peak, with a floor: float16 scales cannot follow tiny weights.
    assert (weighted <= 1.5 * TYPICAL[dtype.name] * abs(values).max(axis=1) + 1e-5).all()
    assert not restored[~values.any(axis=1)].any()


@every_type
def test_bytes_depend_on_neither_the_source_type_nor_neighbouring_rows(dtype):
    values = (np.random.default_rng(1).integers(-127, 128, (37, 512)) / 256).astype(np.float32)
    expected = encode(values.view(np.uint8), F32, dtype)
    for source, kind in ((F16, np.float16), (BF16, ml_dtypes.bfloat16)):
        assert np.array_equal(encode(values.astype(kind).view(np.uint8), source, dtype), expected)
    assert np.array_equal(encode(values[5:8].view(np.uint8), F32, dtype), expected[5:8])


@every_type
@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (-np.inf, "Inf"), (3.4e38, "too large")]
)
def test_values_that_cannot_be_stored_are_refused(dtype, value, word):
    values = np.ones((17, 256), np.float32)
    values[16, 200] = value
    with pytest.raises(GGToolsError, match=word):
        encode(values.view(np.uint8), F32, dtype)


@every_codebook
def test_feedback_lowers_the_error_on_unseen_inputs(dtype):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(6000, 24)) @ random.normal(size=(24, 512))
    inputs = (inputs + 2 * random.normal(size=inputs.shape)).astype("f4")
    weights = random.normal(size=(40, 512)).astype("f4")

    def loss(data):
        return np.square(inputs[5000:] @ (dequantize(data, dtype) - weights).T).sum()

    plain = encode(weights.view(np.uint8), F32, dtype, Guidance(np.square(inputs).mean(axis=0)))
    assert loss(Feedback(inputs[:5000], 2).encode(weights, dtype)) < 0.45 * loss(plain)


@pytest.fixture(scope="module")
def lossless_and_imatrix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    ggtools.convert(MINI, folder / "f32.gguf", "f32")
    return folder / "f32.gguf", their_imatrix(folder / "f32.gguf", folder / "imatrix.gguf")


@every_type
def test_weighted_error_is_below_llama_quantizes(lossless_and_imatrix, out, dtype):
    lossless, imatrix = lossless_and_imatrix
    theirs = out.with_name("theirs.gguf")
    rule = f"ffn_up={dtype}"
    oracles.run(
        "llama-quantize", "--imatrix", imatrix, "--tensor-type", rule, lossless, theirs, "q8_0", 1
    )
    ggtools.convert(lossless, out, "q8_0", tensor_types={"ffn_up": dtype.name}, imatrix=imatrix)
    assert oracles.tensor_types(out) == oracles.tensor_types(theirs)
    source = ggtools.read(ggtools.open(lossless), UP)
    importance = ggtools.read(ggtools.open(imatrix), f"{UP}.in_sum2").ravel()

    def loss(file):
        return (np.square(ggtools.read(ggtools.open(file), UP) - source) @ importance).sum()

    assert loss(out) < loss(theirs)


def test_mxfp4_experts_are_a_rounding_that_llama_cpp_runs(tiny, out):
    (file,) = ggtools.convert(tiny("mixtral"), out, "mxfp4_moe", verify=True).files
    assert oracles.tensor_types(out)["blk.0.ffn_up_exps.weight"] == "MXFP4"
    assert file.report.proof.kind == "rounding"
    assert_runs_as_in_llama_cpp(out, "mixtral")


def _swap_rows(data, dtype):
    data[[3, 4]] = data[[4, 3]]


def _blank_a_block(data, dtype):
    data[5, : dtype.size] = 0


def _shift_by_a_byte(data, dtype):
    data[7] = np.roll(data[7], 1)


def _enlarge(data, dtype):
    data[:] = encode((1.4 * dequantize(data, dtype)).view(np.uint8), F32, dtype)


@every_codebook
@pytest.mark.parametrize("spoil", [_swap_rows, _blank_a_block, _shift_by_a_byte, _enlarge])
def test_verify_fails_a_spoilt_tensor(out, dtype, spoil):
    ggtools.convert(MINI, out, "q8_0", tensor_types={"ffn_up": dtype.name}, verify=True)
    (tensor,) = (each for each in gguf.GGUFReader(out, "r+").tensors if each.name == UP)
    spoil(tensor.data, dtype)
    tensor.data.flush()
    assert UP in ggtools.verify(MINI, out).faults[0]


def test_a_budget_reaches_below_two_bits(out, monkeypatch):
    monkeypatch.setattr("ggtools.conversion.calibrator.FEEDBACK_TOKENS", 1024)
    monkeypatch.setattr("ggtools.conversion.calibrator.SENSITIVITY_TOKENS", 256)
    (file,) = ggtools.convert(MINI, out, bits=1.95, verify=True).files
    assert file.bits_per_weight < 1.95
    assert {"IQ1_S", "IQ1_M"} & set(oracles.tensor_types(out).values())
