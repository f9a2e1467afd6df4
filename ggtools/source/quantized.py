"""Checkpoints that are already quantized, decoded with their scales as rows are read."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ggtools.dtypes import BF16, DTYPES, F32
from ggtools.errors import GGToolsError
from ggtools.files import parse_json
from ggtools.quant.codec import Floats, Rows, is_float
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.tensors import Shape, Stored, Tensor, transposed

_SIGNS_OF = {
    "qweight": "GPTQ or AWQ", "weight_scale_inv": "FP8", "weight_scale": "compressed-tensors",
    "weight_packed": "compressed-tensors", "absmax": "bitsandbytes", "SCB": "bitsandbytes",
    "down_proj_blocks": "MXFP4",
}  # fmt: skip
_ACTIVATION_SCALES = re.compile(
    r"(activation|input|output|\.[qkv]|\.kv)_(global_)?(scale|zero_point)$"
)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # The field that holds each of eight columns.


class _Module:
    """The tensors that together make one weight. Each is removed from the model when taken."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str) -> None:
        self.tensors, self.prefix = tensors, prefix

    def __contains__(self, part: str) -> bool:
        return self.prefix + part in self.tensors

    def take(self, part: str, kind: str | None = None, shape: Shape | None = None) -> Tensor:
        """`kind` is a type's name; without one, any float type will do."""
        if part not in self:
            raise GGToolsError(f"the quantized weights lack {self.prefix}{part}")
        tensor = self.tensors.pop(self.prefix + part)
        scale_like = is_float(tensor.dtype) or tensor.dtype.name == "F8_E8M0"
        fits = tensor.dtype.name == kind if kind else scale_like
        self.require(fits and tensor.count > 0 and shape in (None, tensor.shape), part, tensor)
        return tensor

    def require(self, condition: bool, part: str, tensor: Tensor) -> None:
        if not condition:
            raise GGToolsError(
                f"tensor {self.prefix}{part} is {tensor.dtype} {list(tensor.shape)}, "
                "which does not fit quantization_config or the tensors beside it"
            )


def _whole(tensor: Tensor, dtype: str) -> np.ndarray:
    return tensor.read(0, tensor.rows).view(dtype)


def _flat(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Items `start` to `stop` of a stored tensor, whatever its shape."""
    assert isinstance(tensor, Stored)
    offset = tensor.offset + start * tensor.dtype.size
    return Stored(tensor.file, offset, (stop - start,), tensor.dtype)


def _lookup(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """What each byte of `codes` stands for: one value, or a row of them."""
    wide = np.ascontiguousarray(table).view(f"V{table[0].nbytes}").ravel()
    return wide.take(codes, mode="wrap").view(table.dtype)


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpack 2-, 4- or 8-bit fields along the last axis, low bits first."""
    table = np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return _lookup(table & (1 << bits) - 1, np.ascontiguousarray(words).view(np.uint8))


def _scale_groups(values: np.ndarray, zeros: np.ndarray | int, scales: Floats) -> Floats:
    """(values - zeros) * scales, with one zero and scale for each equal group of a row."""
    grouped = values.reshape(len(values), scales.shape[1], -1).astype(np.float32)
    grouped -= np.asarray(zeros, np.float32)[..., None]
    grouped *= scales[..., None]
    return grouped.reshape(len(values), -1)


class _Decoded(Tensor):
    """A weight computed from its quantized parts. By default it is written as BF16."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, F32, BF16)

    def read(self, start: int, stop: int) -> Rows:
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(self.compute(start, stop), np.float32).view(np.uint8)

    def compute(self, start: int, stop: int) -> Floats:
        raise NotImplementedError


class _Scaled(_Decoded):
    """FP8 or INT8 values with a scale for the tensor, each row, each group or each tile."""

    def __init__(self, module: _Module, weight: str, scale: str, tile: Sequence[int]) -> None:
        self.weight = module.tensors.pop(module.prefix + weight)
        super().__init__(self.weight.shape)
        narrow = self.weight.dtype.name in ("F8_E4M3", "F8_E5M2", "I8")
        module.require(narrow and len(self.shape) in (2, 3) and self.count > 0, weight, self.weight)
        self.scales = module.take(scale)
        self.zeros = (
            module.take("weight_zero_point", "I8", self.scales.shape)
            if "weight_zero_point" in module
            else None
        )
        self.height = self.shape[-2]
        matrices = self.rows // self.height
        each = self.scales.count // matrices
        if tile and each > 1:
            self.tile = tuple(tile)
        else:
            self.tile = (
                (self.height, self.columns)
                if each <= 1
                else (1, self.columns * self.height // each)
            )
        self.grid = [
            -(-size // max(unit, 1)) for size, unit in zip(self.shape[-2:], self.tile, strict=True)
        ]
        fits = min(self.tile) > 0 and self.scales.count == matrices * self.grid[0] * self.grid[1]
        fits = fits and (min(self.grid) == 1 or self.scales.columns == self.grid[1])
        module.require(fits, scale, self.scales)

    def _per_row(self, source: Tensor, start: int, stop: int) -> Floats:
        matrix, row = np.divmod(np.arange(start, stop), self.height)
        band = matrix * self.grid[0] + row // self.tile[0]
        first, width = int(band[0]), self.grid[1]
        values = _flat(source, first * width, (int(band[-1]) + 1) * width).values()
        return values.reshape(-1, width)[band - first]

    def compute(self, start: int, stop: int) -> Floats:
        values = self.weight.values(start, stop)
        full = self.columns // self.tile[1]
        body = values[:, : full * self.tile[1]].reshape(len(values), full, self.tile[1])
        edge = values[:, full * self.tile[1] :]
        for source, apply in ((self.zeros, np.subtract), (self.scales, np.multiply)):
            if source is not None:
                numbers = self._per_row(source, start, stop)
                apply(body, numbers[:, :full, None], out=body)
                apply(edge, numbers[:, -1:], out=edge)
        return values


class _PackedRows(_Decoded):
    """compressed-tensors' pack-quantized form: integers packed along each row."""

    def __init__(self, module: _Module, bits: int) -> None:
        stated = module.tensors.pop(module.prefix + "weight_shape", None)
        if stated is None or stated.shape != (2,):
            raise GGToolsError(f"the quantized weights lack a usable {module.prefix}weight_shape")
        super().__init__(tuple(int(size) for size in np.nan_to_num(stated.array())))
        self.bits, per_word = bits, 32 // bits
        self.packed = module.take("weight_packed", "I32", (self.rows, -(-self.columns // per_word)))
        self.scales = module.take("weight_scale")
        groups = self.scales.columns
        fits = self.scales.shape == (self.rows, groups) and self.columns % groups == 0
        module.require(fits, "weight_scale", self.scales)
        self.zeros = self.groups = None
        if "weight_zero_point" in module:
            self.zeros = module.take(
                "weight_zero_point", "I32", (-(-self.rows // per_word), groups)
            )
        if "weight_g_idx" in module:
            self.groups = _group_index(module, "weight_g_idx", self.columns, groups)

    def compute(self, start: int, stop: int) -> Floats:
        values = _fields(self.packed.read(start, stop), self.bits)[:, : self.columns]
        scales, per_word = self.scales.values(start, stop), 32 // self.bits
        zeros = np.full(scales.shape, 1 << self.bits - 1)
        if self.zeros is not None:
            words = self.zeros.read(start // per_word, -(-stop // per_word)).view("<u4")
            zeros = _fields(words.T, self.bits).T[start % per_word :][: stop - start]
        if self.groups is not None:
            zeros, scales = zeros[:, self.groups], scales[:, self.groups]
        return _scale_groups(values, zeros, scales)


def _group_index(module: _Module, part: str, columns: int, groups: int) -> np.ndarray | None:
    """Each column's group, or None if the groups are simply consecutive."""
    tensor = module.take(part, "I32", (columns,))
    index = _whole(tensor, "<i4")[0]
    module.require(0 <= index.min() and index.max() < groups, part, tensor)
    plain = columns % groups == 0 and (index == np.arange(columns) // (columns // groups)).all()
    return None if plain else index


class _PackedColumns(_Decoded):
    """GPTQ and AWQ, which store the transpose. The packed matrix is read whole, once."""

    def __init__(self, module: _Module, bits: int, awq: bool, zero_offset: int) -> None:
        self.packed, self.scales = module.take("qweight", "I32"), module.take("scales")
        per_word, groups = 32 // bits, self.scales.rows
        super().__init__((self.scales.columns, self.packed.rows * (1 if awq else per_word)))
        width = self.rows // per_word if awq else self.rows
        module.require(self.packed.shape[1:] == (width,), "qweight", self.packed)
        module.require(self.rows % per_word == 0, "scales", self.scales)
        self.zeros = module.take("qzeros", "I32", (groups, self.rows // per_word))
        self.groups = None
        if "g_idx" in module:
            self.groups = _group_index(module, "g_idx", self.columns, groups)
        module.require(self.groups is not None or self.columns % groups == 0, "scales", self.scales)
        self.bits, self.awq, self.zero_offset = bits, awq, zero_offset

    def _along_outputs(self, words: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` from words packed along the outputs; `words` has one row a word."""
        word, field = np.divmod(np.arange(start, stop), 32 // self.bits)
        shifts = (np.take(_AWQ_ORDER, field) if self.awq else field) * self.bits
        return np.asarray(words[word] >> shifts.astype(np.uint32)[:, None] & (1 << self.bits) - 1)

    def compute(self, start: int, stop: int) -> Floats:
        packed, zeros, scales = _RECENT.get(self, self._load)
        if self.awq:
            values = self._along_outputs(packed, start, stop)
        else:
            values = _fields(packed[start:stop], self.bits)
        zeros = self._along_outputs(zeros, start, stop) + self.zero_offset & (1 << self.bits) - 1
        scales = scales[start:stop]
        if self.groups is not None:
            zeros, scales = zeros[:, self.groups], scales[:, self.groups]
        return _scale_groups(values, zeros, scales)

    def _load(self) -> tuple[np.ndarray, ...]:
        arrays = _whole(self.packed, "<u4"), _whole(self.zeros, "<u4"), self.scales.values()
        return tuple(np.ascontiguousarray(array.T) for array in arrays)


class _Recent:
    """What the last two tensors loaded, since consecutive tasks mostly share a tensor."""

    def __init__(self) -> None:
        self.entries: list[tuple[object, Any]] = []

    def get(self, owner: object, load: Callable[[], Any]) -> Any:
        entries = self.entries
        found = next((value for key, value in entries if key is owner), None)
        if found is None:
            found = load()
            self.entries = [(owner, found), *entries[:1]]
        return found


_RECENT = _Recent()


class _FourBit(_Decoded):
    """bitsandbytes' NF4 and FP4: a flat run of table indices, with a scale for each block."""

    def __init__(self, module: _Module, state_name: str) -> None:
        text = _whole(module.take(state_name, "U8"), "u1").tobytes()
        origin = module.prefix + state_name
        state = Settings(parse_json(text, origin), origin)
        super().__init__(tuple(state.items("shape", int, 2)))
        self.block = state.count("blocksize")
        self.codes = module.tensors.pop(module.prefix + "weight", None) or module.take("weight")
        size_fits = min(self.shape) > 0 and self.codes.nbytes == -(-self.count // 2)
        module.require(size_fits and self.columns % 2 == 0, "weight", self.codes)
        self.levels = module.take("weight.quant_map", "F32", (16,))
        blocks, self.nested = -(-self.count // self.block), None
        nested = "weight.nested_absmax" in module
        self.scales = module.take("weight.absmax", "U8" if nested else None, (blocks,))
        if nested:
            run = state.count("nested_blocksize")
            self.nested = (
                module.take("weight.nested_quant_map", "F32", (256,)),
                module.take("weight.nested_absmax", "F32", (-(-blocks // run),)),
                run,
                np.float32(state.real("nested_offset", positive=False)),
            )

    @cached_property
    def _pairs(self) -> np.ndarray:
        levels, byte = self.levels.array(), np.arange(256)
        return np.stack([levels[byte >> 4], levels[byte & 15]], axis=1)

    def compute(self, start: int, stop: int) -> Floats:
        begin, end = start * self.columns, stop * self.columns
        first, last = begin // self.block, -(-end // self.block)
        scales = _flat(self.scales, first, last).array()
        if self.nested:
            table, outer, run, offset = self.nested
            runs = _flat(outer, first // run, -(-last // run)).array()
            factors = runs[np.arange(first, last) // run - first // run]
            scales = table.array()[scales.astype(np.intp)] * factors + offset
        assert isinstance(self.codes, Stored)
        values = _lookup(
            self._pairs, self.codes.file.read(self.codes.offset + begin // 2, (end - begin) // 2)
        )
        if begin % self.block or end % self.block:
            values *= np.repeat(scales, self.block)[begin % self.block :][: end - begin]
        else:
            values.reshape(-1, self.block)[:] *= scales[:, None]
        return values.reshape(stop - start, self.columns)


class _Mxfp4(Tensor):
    """gpt-oss's experts, repacked without loss as GGUF's MXFP4, in (expert, out, in) order."""

    def __init__(self, module: _Module) -> None:
        blocks = module.take("_blocks", "U8")
        module.require(len(blocks.shape) == 4 and blocks.columns == 16, "_blocks", blocks)
        self.blocks, self.scales = blocks, module.take("_scales", "U8", blocks.shape[:3])
        super().__init__((*blocks.shape[:2], 32 * blocks.shape[2]), DTYPES["MXFP4"])

    def read(self, start: int, stop: int) -> Rows:
        per_row = self.scales.columns
        halves = self.blocks.read(start * per_row, stop * per_row).view("<u8")
        # A byte holds weights 2j and 2j+1 here, but j and j+16 in GGUF.
        low, high, nibbles = halves[:, 0], halves[:, 1], np.uint64(0x0F0F0F0F0F0F0F0F)
        even = (low & nibbles | (high & nibbles) << np.uint64(4)).view(np.uint8)
        odd = (low >> np.uint64(4) & nibbles | high & ~nibbles).view(np.uint8)
        out = np.empty((len(halves), 17), np.uint8)
        out[:, 0] = self.scales.read(start, stop).ravel()
        out[:, 1:] = (
            (even | odd.astype("<u2") << 8).astype("<u2", copy=False).view(np.uint8).reshape(-1, 16)
        )
        return out.reshape(stop - start, -1)


def _prefixes(tensors: dict[str, Tensor], suffix: str) -> list[_Module]:
    return [_Module(tensors, n.removesuffix(suffix)) for n in tensors if n.endswith(suffix)]


def _tile(settings: Settings, key: str) -> list[int]:
    return settings.items(key, int, 2) if settings.has(key) else []


def _bits(settings: Settings, key: str, allowed: tuple[int, ...]) -> int:
    if settings.count(key) not in allowed:
        raise settings.error(key, f"but only {' or '.join(map(str, allowed))} bits can be decoded")
    return settings.count(key)


def _fp8(tensors: dict[str, Tensor], settings: Settings) -> None:
    tile = _tile(settings, "weight_block_size")
    for suffix in ("_scale_inv", "_scale"):
        for name in [n.removesuffix(suffix) for n in tensors if n.endswith(suffix)]:
            if name in tensors:
                prefix, _, weight = name.rpartition(".")
                module = _Module(tensors, prefix + ".")
                tensors[name] = _Scaled(module, weight, weight + suffix, tile)


def _compressed_tensors(tensors: dict[str, Tensor], settings: Settings) -> None:
    form = settings.word("format", "")
    for key in ("transform_config", "sparsity_config"):
        extra = settings.section(key)
        if extra.values and extra.word("format", "") != "dense":
            raise settings.error(key, "which cannot be decoded")
    groups = settings.section("config_groups")
    schemes = [groups.section(name).section("weights") for name in groups.values]
    if form not in ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"):
        raise settings.error("format", "which cannot be decoded")
    key = "num_bits" if form == "pack-quantized" else "block_structure"
    if not schemes or any(each.values.get(key) != schemes[0].values.get(key) for each in schemes):
        raise settings.error("config_groups", f"but its groups must agree on {key}")
    if form != "pack-quantized":
        _fp8(
            tensors,
            Settings({"weight_block_size": _tile(schemes[0], key) or None}, settings.origin),
        )
        return
    for module in _prefixes(tensors, "weight_packed"):
        tensors[module.prefix + "weight"] = _PackedRows(module, _bits(schemes[0], key, (2, 4, 8)))


def _gptq_or_awq(tensors: dict[str, Tensor], settings: Settings) -> None:
    awq = settings.word("quant_method") == "awq"
    keys = ("version", "format") if awq else ("checkpoint_format", "format")
    key = next(filter(settings.has, keys), keys[0])
    form = settings.word(key, "gemm" if awq else "gptq")
    if form not in (("gemm",) if awq else ("gptq", "gptq_v2")):
        raise settings.error(key, "which cannot be decoded")
    bits = _bits(settings, "bits", (4,) if awq else (2, 4, 8))
    for module in _prefixes(tensors, "qweight"):
        tensors[module.prefix + "weight"] = _PackedColumns(module, bits, awq, int(form == "gptq"))


def _bitsandbytes(tensors: dict[str, Tensor], settings: Settings) -> None:
    if settings.flag("load_in_8bit"):
        raise settings.error("load_in_8bit", "but only bitsandbytes' 4-bit forms can be decoded")
    for state in (f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")):
        for module in _prefixes(tensors, state):
            tensors[module.prefix + "weight"] = _FourBit(module, state)


def _mxfp4(tensors: dict[str, Tensor], _: Settings) -> None:
    for module in _prefixes(tensors, "_blocks"):
        # Float checkpoints store (expert, in, out). Transposing back costs nothing.
        tensors[module.prefix] = transposed(_Mxfp4(module))


_SCHEMES = {
    "fp8": _fp8, "fbgemm_fp8": _fp8, "compressed-tensors": _compressed_tensors,
    "gptq": _gptq_or_awq, "awq": _gptq_or_awq, "bitsandbytes": _bitsandbytes, "mxfp4": _mxfp4,
}  # fmt: skip


def decode_all(stored: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Replace each group of quantized tensors by the weight it stands for. Nothing is just cast."""
    tensors = dict(stored)
    owner = config.outer if config.outer.has("quantization_config") else config
    settings = owner.section("quantization_config")
    if settings.values:
        method = settings.word(
            "quant_method", "bitsandbytes" if settings.has("load_in_4bit") else None
        )
        if method not in _SCHEMES:
            raise settings.error("quant_method", f"but only {', '.join(_SCHEMES)} can be decoded")
        tensors = {n: t for n, t in tensors.items() if not _ACTIVATION_SCALES.search(n)}
        _SCHEMES[method](tensors, settings)
    explanation = (
        "quantization_config does not cover it"
        if settings.values
        else "config.json has no quantization_config"
    )
    for name in tensors:
        if scheme := _SIGNS_OF.get(name.rpartition(".")[2]):
            raise GGToolsError(f"tensor {name} comes from {scheme} quantization, but {explanation}")
    for name, tensor in tensors.items():
        if not is_float(tensor.dtype):
            raise GGToolsError(
                f"tensor {name} is {tensor.dtype}, not a float type, and {explanation}"
            )
    return tensors
