"""The settings of GPTQ and AWQ, and of AutoRound, which packs weights as they do."""

from collections.abc import Collection

from ggtools.errors import GGToolsError
from ggtools.source.quantized.packed import PackedColumns
from ggtools.source.quantized.parts import Module, checked_bits, modules_with
from ggtools.source.settings import Settings
from ggtools.tensors import Tensor

_GPTQ_BITS = (2, 3, 4, 8)  # GPTQModel splits the other widths into planes.
_AWQ_BITS = (4,)
_AUTO_ROUND_BITS = (2, 3, 4, 5, 6, 7, 8)
_AUTO_ROUND_FORMS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}
"""After dynamic_import_quant_linear_for_packing in auto_round/export/export_to_autoround/."""


def _own_bits(module: Module, settings: Settings, key: str, allowed: tuple[int, ...]) -> int:
    """`key` sets bits and group sizes by pattern. The shapes show the outcome."""
    zeros, scales = (module.tensors.get(module.prefix + part) for part in ("qzeros", "scales"))
    if not (zeros and scales and scales.columns):
        return allowed[0]  # Decoding names what is missing.
    bits = 32 * zeros.columns / scales.columns
    if bits not in allowed:
        raise settings.error(
            key, f"and gives {module.prefix}qweight {bits:g} bits, which cannot be decoded"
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
    allowed = _AWQ_BITS if awq else _GPTQ_BITS
    bits = checked_bits(settings, "bits", allowed)
    group_size = settings.count("group_size", -1, least=-1)
    for module in modules_with(tensors, "qweight"):
        if settings.values.get("dynamic"):
            weight = PackedColumns(
                module, _own_bits(module, settings, "dynamic", allowed), form, -1
            )
        else:
            weight = PackedColumns(module, bits, form, group_size)
        tensors[module.prefix + "weight"] = weight


def _own_group_size(module: Module, bits: int, form: str, stated: Collection[int]) -> int:
    """The one of the `stated` sizes that gives so many scales. A last group may be short."""
    codes, scales = (module.tensors.get(module.prefix + part) for part in ("qweight", "scales"))
    if not (codes and scales and codes.rows):
        return -1  # Decoding names what is missing.
    columns = codes.rows if form == "gemm" else codes.rows * 32 // bits
    sizes = {size if 0 < size < columns else columns for size in stated}
    fitting = [size for size in sizes if -(-columns // size) == scales.rows]
    if len(fitting) != 1:
        raise GGToolsError(
            f"{module.prefix}weight has {scales.rows} groups of scales, which does not fit "
            "exactly one group_size of quantization_config"
        )
    return fitting[0]


def decode_auto_round(tensors: dict[str, Tensor], settings: Settings) -> None:
    form = _AUTO_ROUND_FORMS.get(settings.word("packing_format", ""))
    if form is None:
        known = ", ".join(_AUTO_ROUND_FORMS)
        raise settings.error("packing_format", f"but only {known} can be decoded")
    extra = settings.section("extra_config")
    schemes = [settings, *map(extra.section, extra.values)]
    for scheme in schemes:
        is_quantized = scheme.count("bits", settings.count("bits")) < 16
        if is_quantized and not scheme.word("data_type", "int").startswith("int"):
            raise scheme.error("data_type", "but of AutoRound's types only int can be decoded")
    sizes = {s.count("group_size", least=-1) for s in schemes if s.has("group_size")}
    allowed = _AWQ_BITS if form == "gemm" else _AUTO_ROUND_BITS
    for module in modules_with(tensors, "qweight"):
        bits = _own_bits(module, settings, "extra_config", allowed)
        group_size = _own_group_size(module, bits, form, sizes)
        tensors[module.prefix + "weight"] = PackedColumns(module, bits, form, group_size)
