"""How long llama.cpp takes to generate a token, by the types of a file's tensors."""

from collections.abc import Mapping

from ggtools.dtypes import DType

SLOWDOWN = 1.07
"""How much longer than its plain mix a `best` file may take, by this table."""

# Picoseconds for each weight, by llama-bench on two cores of a Zen 5. The fast types are those
# that ggml-cpu/repack.cpp interleaves, on AVX2 and on ARM as well.
_COSTS = {
    "Q2_K": 13,
    "Q3_K": 23,
    "IQ4_XS": 25,
    "Q4_K": 13,
    "IQ4_NL": 14,
    "Q4_0": 14,
    "Q4_1": 27,
    "Q5_K": 24,
    "Q5_0": 27,
    "Q5_1": 31,
    "Q6_K": 23,
    "Q8_0": 26,
    "IQ3_S": 62,
    "IQ3_XXS": 43,
    "IQ2_S": 30,
    "IQ2_XS": 39,
    "IQ2_XXS": 40,
    "IQ1_M": 30,
    "IQ1_S": 31,
}
_COST_OF_A_BIT = 2.45  # Floats are limited by the memory's bandwidth.


def cost(dtype: DType) -> float:
    return _COSTS.get(dtype.name) or _COST_OF_A_BIT * dtype.bits


def generation_time(types: Mapping[str, DType], work: Mapping[str, float]) -> float:
    """`work` is how many of each tensor's weights one token is multiplied by."""
    return sum(weights * cost(types[name]) for name, weights in work.items())
