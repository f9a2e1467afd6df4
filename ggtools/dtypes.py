"""Element types of both formats.

The table repeats the `gguf` package's, and a test holds the two together: importing
that package would double the start-up time of `dump`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """A type that stores `block` consecutive weights of a row in `size` bytes."""

    name: str
    gguf_id: int | None
    block: int
    size: int

    def __str__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.block > 1

    @property
    def bits(self) -> float:
        return 8 * self.size / self.block

    def nbytes(self, count: int) -> int:
        return count // self.block * self.size


# The ids are ggml_type in llama.cpp's ggml/include/ggml.h; the blocks are in ggml-common.h.
_SHARED = [
    DType("F32", 0, 1, 4),
    DType("F16", 1, 1, 2),
    DType("BF16", 30, 1, 2),
    DType("F64", 28, 1, 8),
    DType("I8", 24, 1, 1),
    DType("I16", 25, 1, 2),
    DType("I32", 26, 1, 4),
    DType("I64", 27, 1, 8),
    DType("F8_E4M3", 43, 1, 1),
]
_GGUF_ONLY = [
    DType("Q4_0", 2, 32, 18),
    DType("Q4_1", 3, 32, 20),
    DType("Q5_0", 6, 32, 22),
    DType("Q5_1", 7, 32, 24),
    DType("Q8_0", 8, 32, 34),
    DType("Q8_1", 9, 32, 40),
    DType("Q2_K", 10, 256, 84),
    DType("Q3_K", 11, 256, 110),
    DType("Q4_K", 12, 256, 144),
    DType("Q5_K", 13, 256, 176),
    DType("Q6_K", 14, 256, 210),
    DType("Q8_K", 15, 256, 292),
    DType("IQ2_XXS", 16, 256, 66),
    DType("IQ2_XS", 17, 256, 74),
    DType("IQ3_XXS", 18, 256, 98),
    DType("IQ1_S", 19, 256, 50),
    DType("IQ4_NL", 20, 32, 18),
    DType("IQ3_S", 21, 256, 110),
    DType("IQ2_S", 22, 256, 82),
    DType("IQ4_XS", 23, 256, 136),
    DType("IQ1_M", 29, 256, 56),
    DType("TQ1_0", 34, 256, 54),
    DType("TQ2_0", 35, 256, 66),
    DType("MXFP4", 39, 32, 17),
    DType("NVFP4", 40, 64, 36),
    DType("Q1_0", 41, 128, 18),
    DType("Q2_0", 42, 64, 18),
]
_SAFETENSORS_ONLY = [
    DType("BOOL", None, 1, 1),
    DType("U8", None, 1, 1),
    DType("U16", None, 1, 2),
    DType("U32", None, 1, 4),
    DType("U64", None, 1, 8),
    DType("C64", None, 1, 8),
    DType("F8_E5M2", None, 1, 1),
    DType("F8_E8M0", None, 1, 1),
    DType("F8_E4M3FNUZ", None, 1, 1),
    DType("F8_E5M2FNUZ", None, 1, 1),
    DType("F4", None, 2, 1),
    DType("F6_E2M3", None, 4, 3),
    DType("F6_E3M2", None, 4, 3),
]

DTYPES = {dtype.name: dtype for dtype in _SHARED + _GGUF_ONLY + _SAFETENSORS_ONLY}
GGUF_DTYPES = {dtype.gguf_id: dtype for dtype in _SHARED + _GGUF_ONLY}
SAFETENSORS_DTYPES = {dtype.name: dtype for dtype in _SHARED + _SAFETENSORS_ONLY}

F32 = DTYPES["F32"]
F16 = DTYPES["F16"]
BF16 = DTYPES["BF16"]
F64 = DTYPES["F64"]
MXFP4 = DTYPES["MXFP4"]
NVFP4 = DTYPES["NVFP4"]
FLOATS = (F32, F16, BF16)
"""The float types that kernels read and write; they know each by its index here."""
TORCH_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
"""As torch and config.json spell the types that we take from them."""
