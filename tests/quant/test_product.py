"""Multiplying straight from stored rows, against NumPy on what `gguf` decodes."""

import pickle

import numpy as np
import pytest

from ggtools.dtypes import DTYPES, F32
from ggtools.quant.codec import encode
from ggtools.quant.product import Inputs
from tests.support.oracles import dequantize


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_K", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize(("tokens", "rows"), [(1, 1), (9, 33), (300, 70)])
def test_a_product_equals_numpys(name, tokens, rows):
    dtype = DTYPES[name]
    columns = 768 if dtype.quantized else 601
    random = np.random.default_rng(0)
    weights = random.normal(size=(rows, columns)).astype("f4")
    x = random.normal(size=(tokens, columns)).astype("f4")
    data = encode(weights.view(np.uint8), F32, dtype)
    sent = pickle.loads(pickle.dumps(Inputs(x)))
    expected = x.astype("f8") @ dequantize(data, dtype).T
    np.testing.assert_allclose(sent.times(data, dtype), expected, atol=3e-4)


def test_rows_of_another_length_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        Inputs(np.ones((2, 64), "f4")).times(np.zeros((3, 128), np.uint8), F32)
