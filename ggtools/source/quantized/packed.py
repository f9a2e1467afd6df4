"""Integers packed into 32-bit words: compressed-tensors, GPTQ and AWQ."""

import numpy as np

from ggtools.quant.codec import Floats
from ggtools.quant.scaled import decode_scaled
from ggtools.source.quantized.eight_bit import decode_eight_bit
from ggtools.source.quantized.parts import Decoded, Module, checked_bits, modules_with
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor, transposed

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # The field of a word that holds each of eight rows.


def _unpack_rows(
    words: Tensor, start: int, stop: int, bits: int, awq: bool = False, offset: int = 0
) -> np.ndarray:
    """Rows `start` to `stop`, a byte each, from words that each hold several rows' fields.

    `offset` is added to each whole word first.
    """
    per_word = 32 // bits
    data = words.read(start // per_word, -(-stop // per_word)).view("<u4")
    if offset:
        data = data + np.uint32(offset)
    out = np.empty((len(data), per_word, words.columns), np.uint8)
    for row, field in enumerate(_AWQ_FIELDS if awq else range(per_word)):
        out[:, row] = data >> field * bits
    out &= (1 << bits) - 1
    return out.reshape(-1, words.columns)[start % per_word :][: stop - start]


class _PackedRows(Decoded):
    """compressed-tensors packs weights along each row, and zeros along the rows."""

    def __init__(self, module: Module, bits: int) -> None:
        stated = module.take("weight_shape", "I64", "I32", shape=(2,))
        super().__init__(tuple(int(size) for size in stated.array()))
        self.bits = bits
        per_word = 32 // bits
        self.packed = module.take(
            "weight_packed", "I32", shape=(self.rows, -(-self.columns // per_word))
        )
        self.scales = module.take("weight_scale")
        count = self.scales.columns
        module.require(
            self.scales.shape == (self.rows, count) and self.columns % count == 0,
            "weight_scale",
            self.scales,
        )
        self.groups, self.zeros = module.groups("weight_g_idx", self.columns, count), None
        if "weight_zero_point" in module:
            self.zeros = module.take(
                "weight_zero_point", "I32", shape=(-(-self.rows // per_word), count)
            )

    def compute(self, start: int, stop: int) -> Floats:
        zeros = (
            _unpack_rows(self.zeros, start, stop, self.bits) if self.zeros else 1 << self.bits - 1
        )
        codes = self.packed.read(start, stop)
        scales = self.scales.values(start, stop)
        return decode_scaled(codes, f"U{self.bits}", self.columns, scales, self.groups, zeros)


class _PackedColumns(Decoded):
    """GPTQ and AWQ store the transpose. GPTQ packs along the inputs, AWQ along the outputs."""

    def __init__(self, module: Module, bits: int, form: str, group_size: int) -> None:
        packed = module.take("qweight", "I32")
        scales = module.take("scales")
        self.bits = bits
        self.awq = form == "gemm"
        # The older format stores each zero less one. GPTQModel (utils/model.py) subtracts from
        # whole words, so a zero of 0 borrows from its neighbour, and adding must carry.
        self.zero_offset = 0xFFFFFFFF // ((1 << bits) - 1) if form == "gptq" else 0
        per_word = 32 // bits
        super().__init__((scales.columns, packed.rows * (1 if self.awq else per_word)))
        module.require(len(scales.shape) == 2 and self.rows % per_word == 0, "scales", scales)
        module.require(
            packed.shape[1:] == (self.rows // (per_word if self.awq else 1),), "qweight", packed
        )
        zeros = module.take("qzeros", "I32", shape=(scales.rows, self.rows // per_word))
        self.parts = tuple(map(transposed, (packed, zeros, scales)))
        self.groups = module.groups("g_idx", self.columns, scales.rows, group_size)

    def compute(self, start: int, stop: int) -> Floats:
        packed, zeros, scales = self.parts
        codes = (
            _unpack_rows(packed, start, stop, self.bits, True)
            if self.awq
            else packed.read(start, stop)
        )
        offsets = _unpack_rows(zeros, start, stop, self.bits, self.awq, self.zero_offset)
        kind = "U8" if self.awq else f"U{self.bits}"
        return decode_scaled(
            codes, kind, self.columns, scales.values(start, stop), self.groups, offsets
        )


def decode_compressed_tensors(tensors: dict[str, Tensor], settings: Settings) -> None:
    for key in ("transform_config", "sparsity_config"):
        extra = settings.section(key)
        if extra.values and extra.word("format", "") != "dense":
            raise settings.error(key, "which cannot be decoded")
    form = settings.word("format", "")
    groups = settings.section("config_groups")
    if form not in ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"):
        raise settings.error("format", "which cannot be decoded")
    schemes = [groups.section(name).section("weights") for name in groups.values]
    key = "num_bits" if form == "pack-quantized" else "block_structure"
    if not schemes or any(each.values.get(key) != schemes[0].values.get(key) for each in schemes):
        raise settings.error("config_groups", f"but its groups must agree on {key}")
    if form != "pack-quantized":
        decode_eight_bit(tensors, schemes[0], key)
    for module in modules_with(tensors, "weight_packed"):
        tensors[module.prefix + "weight"] = _PackedRows(
            module, checked_bits(schemes[0], "num_bits", (2, 4, 8))
        )


def _own_bits(module: Module, settings: Settings, allowed: tuple[int, ...]) -> int:
    """GPTQModel's `dynamic` sets bits and group sizes by pattern. The shapes show the outcome."""
    zeros, scales = (module.tensors.get(module.prefix + part) for part in ("qzeros", "scales"))
    if not (zeros and scales and scales.columns):
        return allowed[0]  # Decoding names what is missing.
    bits = 32 * zeros.columns / scales.columns
    if bits not in allowed:
        raise settings.error(
            "dynamic", f"and gives {module.prefix}qweight {bits:g} bits, which cannot be decoded"
        )
    return int(bits)


def decode_gptq_or_awq(tensors: dict[str, Tensor], settings: Settings) -> None:
    awq = settings.word("quant_method") == "awq"
    keys, known = (
        (("version", "format"), ("gemm",))
        if awq
        else (("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    )
    key = next(filter(settings.has, keys), keys[0])
    if (form := settings.word(key, known[0])) not in known:
        raise settings.error(key, "which cannot be decoded")
    allowed = (4,) if awq else (2, 4, 8)
    bits = checked_bits(settings, "bits", allowed)
    group_size = settings.count("group_size", -1, least=-1)
    for module in modules_with(tensors, "qweight"):
        if settings.values.get("dynamic"):
            weight = _PackedColumns(module, _own_bits(module, settings, allowed), form, -1)
        else:
            weight = _PackedColumns(module, bits, form, group_size)
        tensors[module.prefix + "weight"] = weight
