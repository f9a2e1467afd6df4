"""Tiny random models that see images, and their embeddings by transformers and by libmtmd."""

import copy
import ctypes
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ggtools
from tests.support import oracles
from tests.support.families import CASES as TEXT_CASES
from tests.support.families import COMMON, randomize
from tests.support.places import ROOT
from tests.support.tokenizers_ import save_byte_level, save_sentencepiece

# Unequal colours, so that a mean or a deviation that is lost shows.
COLOURS = {"image_mean": [0.45, 0.5, 0.6], "image_std": [0.3, 0.25, 0.4]}
TOKENS = ["[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>"]


class Case(NamedTuple):
    model_type: str
    text: dict
    vision: dict
    processor: dict
    sizes: tuple
    """The heights and widths of a square image and of another, which need no resizing."""
    outer: dict = {}  # noqa: RUF012


def _text(case, **changes):
    model_type, settings = TEXT_CASES[case]
    return COMMON | settings | {"model_type": model_type, "vocab_size": 640} | changes


def _qwen_text(model_type, sections, **changes):
    rope = {"rope_type": "default", "rope_theta": 5e5, "mrope_section": sections}
    return COMMON | {"model_type": model_type, "vocab_size": 640, "rope_parameters": rope} | changes


_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 4, "patch_size": 8}
_SIGLIP = _TOWER | {"image_size": 48}
_TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
_PIXTRAL = _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 128}
_EDGE = {"size": {"longest_edge": 128}}
_QWEN = {"depth": 4, "num_heads": 4, "hidden_size": 64, "intermediate_size": 96}
_QWEN |= {"out_hidden_size": 256, "patch_size": 14}
_QWEN3 = _QWEN | {"patch_size": 8, "num_position_embeddings": 25}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [2, 0]}
_AREAS = {"size": {"shortest_edge": 1024, "longest_edge": 90000}}
_GEMMA4 = _TOWER | {"head_dim": 32, "num_key_value_heads": 2, "position_embedding_size": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SIGLIP2 = _TOWER | {"model_type": "siglip2_vision_model", "num_patches": 49}
_LFM2_TILES = {"encoder_patch_size": 8, "tile_size": 128, "min_tiles": 3, "max_tiles": 9}
_LFM3 = _TOWER | {"num_key_value_heads": 2, "layer_types": ["full_attention", "conv"]}
_SMALL = (64, 64), (48, 80)
_LARGE = (168, 168), (140, 252)
_FIXED = (48, 48), (48, 96)
CASES = {
    "idefics3": Case("idefics3", _text("llama"), _SIGLIP, _TILES, _FIXED, {"scale_factor": 3}),
    "smolvlm": Case("smolvlm", _text("llama"), _SIGLIP | {"intermediate_size": 64}, _TILES, _FIXED),
    "gemma3": Case("gemma3", _text("gemma3"), _SIGLIP, {}, _FIXED[:1], {"mm_tokens_per_image": 9}),
    "gemma4": Case(
        "gemma4",
        _text("gemma4", vocab_size_per_layer_input=640),
        _GEMMA4,
        {},
        ((72, 72), (48, 120)),
    ),
    "gemma4-clipped": Case(
        "gemma4",
        _text("gemma4", vocab_size_per_layer_input=640),
        _GEMMA4 | {"use_clipped_linears": True, "standardize": True, "pooling_kernel_size": 2},
        {},
        _SMALL,
    ),
    "gemma4-unified": Case(
        "gemma4_unified",
        _text("gemma4", model_type="gemma4_unified_text", hidden_size_per_layer_input=0),
        {"patch_size": 8, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 64},
        {},
        ((72, 72), (48, 120)),
    ),
    "mistral3": Case(
        "mistral3", _text("ministral3"), _PIXTRAL | {"hidden_act": "silu"}, _EDGE, _SMALL
    ),
    "pixtral": Case(
        "llava",
        _text("mistral"),
        _PIXTRAL,
        _EDGE,
        _SMALL,
        {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
    ),
    "qwen2-vl": Case(
        "qwen2_vl",
        _qwen_text("qwen2_vl_text", [4, 6, 6]),
        {"depth": 2, "num_heads": 4, "embed_dim": 64, "mlp_ratio": 2, "hidden_size": 256},
        _AREAS,
        _LARGE,
    ),
    "qwen2.5-vl": Case(
        "qwen2_5_vl",
        _qwen_text("qwen2_5_vl_text", [4, 6, 6]),
        _QWEN | {"fullatt_block_indexes": [1, 3]},
        _AREAS,
        _LARGE,
    ),
    "qwen3-vl": Case(
        "qwen3_vl",
        _qwen_text("qwen3_vl_text", [11, 11, 10], head_dim=64, num_hidden_layers=3),
        _DEEPSTACK,
        _AREAS,
        _SMALL,
    ),
    "qwen3-vl-moe": Case(
        "qwen3_vl_moe",
        _qwen_text("qwen3_vl_moe_text", [6, 5, 5], num_hidden_layers=3, **_EXPERTS),
        _DEEPSTACK,
        _AREAS,
        _SMALL,
    ),
    "qwen3.5": Case("qwen3_5", _text("qwen3.5"), _QWEN3, _AREAS, _SMALL),
    "qwen3.5-moe": Case("qwen3_5_moe", _text("qwen3.5-moe"), _QWEN3, _AREAS, _SMALL),
    "lfm2-vl": Case(
        "lfm2_vl",
        _text("lfm2"),
        _SIGLIP2 | {"vision_use_head": False},
        _LFM2_TILES,
        _SMALL,
        {"projector_hidden_size": 96},
    ),
    "lfm2-vl-no-norm": Case(
        "lfm2_vl",
        _text("lfm2"),
        _SIGLIP2 | {"intermediate_size": 64},
        {"encoder_patch_size": 8, "downsample_factor": 3, "do_image_splitting": False},
        ((72, 72), (48, 120)),
        {"projector_hidden_size": 64, "projector_use_layernorm": False, "downsample_factor": 3},
    ),
    "lfm3-vl": Case("lfm3_vl", _text("lfm3"), _LFM3, _AREAS, _SMALL, {"projector_hidden_size": 96}),
}


def _set_buffers(model):
    torch = oracles.library("torch")
    ends = {"input_min": -2.0, "input_max": 2.5, "output_min": -1.5}  # output_max stays infinite.
    for name, buffer in model.named_buffers():
        last = name.rpartition(".")[2]
        if last in ends:
            buffer.fill_(ends[last])
        elif last in ("std_bias", "std_scale"):
            buffer.copy_(1 + 0.3 * torch.randn(buffer.shape))


def make_model(name):
    torch, transformers = oracles.library("torch"), oracles.library("transformers")
    case = copy.deepcopy(CASES[name])
    config = transformers.AutoConfig.for_model(
        case.model_type, text_config=case.text, vision_config=case.vision, **case.outer
    )
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    _set_buffers(model)
    if case.model_type == "gemma4":  # Its scores are not scaled, and so would magnify any rounding.
        for layer in model.model.vision_tower.encoder.layers:
            layer.self_attn.q_norm.weight.data *= case.vision["head_dim"] ** -0.5
    return model.eval()


def _save_tokenizer(folder, name):
    if name.startswith("gemma"):
        save_sentencepiece(folder, prefix=False, with_json=True)
        return
    save_byte_level(
        folder, "qwen35" if "3.5" in name else "qwen2" if "qwen" in name else "llama-bpe"
    )
    tokenizer = oracles.library("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))


def save_model(folder, name, model, **options):
    model.save_pretrained(folder, **options)
    _save_tokenizer(folder, name)
    processor = COLOURS | CASES[name].processor
    (folder / "preprocessor_config.json").write_text(json.dumps(processor), "utf-8")
    return folder


def assert_same_projector(first, second):
    """But for how the source spelt its settings."""
    found = ggtools.diff(first, second)
    assert {key.name for key in found.metadata} <= {"ggtools.vision", "general.name"}
    assert not (found.changed or found.added or found.removed)


def picture(height, width):
    return np.random.default_rng(height * width).integers(0, 256, (height, width, 3), np.uint8)


# transformers


def _qwen_features(model, pixels):
    torch = oracles.library("torch")
    side = model.config.vision_config.patch_size
    rows, columns = pixels.shape[1] // side, pixels.shape[2] // side
    frames = pixels[:, None].expand(-1, 2, -1, -1)
    squares = frames.reshape(3, 2, rows // 2, 2, side, columns // 2, 2, side)
    patches = squares.permute(2, 5, 3, 6, 0, 1, 4, 7).reshape(rows * columns, -1)
    out = model.get_image_features(patches, torch.tensor([[1, rows, columns]]))
    further = [
        torch.cat([*each]).reshape(rows * columns // 4, -1)
        for each in out.get("deepstack_features") or []
    ]
    return torch.cat([out.pooler_output[0], *further], dim=-1)


def _gemma4_features(model, pixels):
    torch = oracles.library("torch")
    vision = model.config.vision_config
    side = getattr(vision, "model_patch_size", vision.patch_size)
    rows, columns = pixels.shape[1] // side, pixels.shape[2] // side
    patches = pixels.reshape(3, rows, side, columns, side).permute(1, 3, 2, 4, 0)
    places = torch.tensor([[(x, y) for y in range(rows) for x in range(columns)]])
    out = model.get_image_features(patches.reshape(1, rows * columns, -1), places).pooler_output
    return torch.cat([*out])


def _lfm2_features(model, pixels):
    torch = oracles.library("torch")
    side = model.config.vision_config.patch_size
    rows, columns = pixels.shape[1] // side, pixels.shape[2] // side
    patches = pixels.reshape(3, rows, side, columns, side).permute(1, 3, 2, 4, 0)
    return model.get_image_features(
        patches.reshape(1, rows * columns, -1),
        torch.tensor([[rows, columns]]),
        torch.ones(1, rows * columns, dtype=torch.int32),
    ).pooler_output[0]


def _pixtral_features(model, pixels):
    """With the token that the processor puts between rows."""
    torch = oracles.library("torch")
    sizes = torch.tensor([pixels.shape[1:]])
    features = model.get_image_features(pixels[None], image_sizes=sizes).pooler_output[0]
    side = model.config.vision_config.patch_size * getattr(model.config, "spatial_merge_size", 1)
    separator = model.get_input_embeddings().weight[512:513]
    rows = features.reshape(pixels.shape[1] // side, -1, features.shape[-1])
    return torch.cat([part for row in rows for part in (row, separator)][:-1])


def transformers_embeddings(model, image):
    torch = oracles.library("torch")
    kind = model.config.model_type
    colours = image / 255
    if not kind.startswith("gemma4"):
        colours = (colours - COLOURS["image_mean"]) / COLOURS["image_std"]
    pixels = torch.tensor(colours, dtype=torch.float32).permute(2, 0, 1)
    with torch.no_grad():
        if kind.startswith(("qwen", "lfm3")):
            features = _qwen_features(model, pixels)
        elif kind == "lfm2_vl":
            features = _lfm2_features(model, pixels)
        elif kind.startswith("gemma4"):
            features = _gemma4_features(model, pixels)
        elif kind in ("mistral3", "llava"):
            features = _pixtral_features(model, pixels)
        else:
            batch = pixels[None] if kind == "gemma3" else pixels[None, None]
            features = model.get_image_features(batch).pooler_output[0]
    return features.reshape(-1, features.shape[-1]).numpy()


# libmtmd


class _ModelParams(ctypes.Structure):
    """Room for llama_model_params, which is only passed on."""

    _fields_ = (("opaque", ctypes.c_void_p * 32),)


class _ContextParams(ctypes.Structure):
    """mtmd_context_params in tools/mtmd/mtmd.h"""

    _fields_ = (
        ("use_gpu", ctypes.c_bool),
        ("device", ctypes.c_void_p),
        ("print_timings", ctypes.c_bool),
        ("n_threads", ctypes.c_int),
        ("image_marker", ctypes.c_char_p),
        ("media_marker", ctypes.c_char_p),
        ("flash_attn_type", ctypes.c_int),
        ("warmup", ctypes.c_bool),
        ("image_min_tokens", ctypes.c_int),
        ("image_max_tokens", ctypes.c_int),
        ("rest", ctypes.c_void_p * 5),
    )


class _InputText(ctypes.Structure):
    _fields_ = (
        ("text", ctypes.c_char_p),
        ("text_len", ctypes.c_size_t),
        ("add_special", ctypes.c_bool),
        ("parse_special", ctypes.c_bool),
    )


def _encode(library, text, projector, image_file, least_tokens):
    """Replaces the image in the file by the embeddings of each of its chunks."""
    mtmd = ctypes.CDLL(library)

    def call(name, *arguments, returns=ctypes.c_void_p):
        function = getattr(mtmd, name)
        function.restype = returns
        result = function(*arguments)
        assert result or returns is not ctypes.c_void_p, name
        return ctypes.c_void_p(result) if returns is ctypes.c_void_p else result

    model_params = call("llama_model_default_params", returns=_ModelParams)
    model = call("llama_model_load_from_file", text.encode(), model_params)
    width = call("llama_model_n_embd_inp", model, returns=ctypes.c_int)
    params = call("mtmd_context_params_default", returns=_ContextParams)
    params.use_gpu = params.warmup = False
    params.n_threads = 1
    params.flash_attn_type = 0
    params.image_min_tokens = int(least_tokens)
    context = call("mtmd_init_from_file", projector.encode(), model, params)
    image = np.load(image_file)["image"]
    bitmap = call("mtmd_bitmap_init", image.shape[1], image.shape[0], image.tobytes())
    chunks = call("mtmd_input_chunks_init")
    marker = call("mtmd_default_marker", returns=ctypes.c_char_p)
    prompt = ctypes.byref(_InputText(marker, len(marker), False, True))
    bitmaps = ctypes.byref(bitmap), ctypes.c_size_t(1)
    assert not call("mtmd_tokenize", context, chunks, prompt, *bitmaps, returns=ctypes.c_int)
    found = []
    for index in range(call("mtmd_input_chunks_size", chunks, returns=ctypes.c_size_t)):
        chunk = call("mtmd_input_chunks_get", chunks, ctypes.c_size_t(index))
        if call("mtmd_input_chunk_get_type", chunk, returns=ctypes.c_int):
            assert not call("mtmd_encode_chunk", context, chunk, returns=ctypes.c_int)
            tokens = call("mtmd_input_chunk_get_n_tokens", chunk, returns=ctypes.c_size_t)
            data = call("mtmd_get_output_embd", context, returns=ctypes.POINTER(ctypes.c_float))
            found.append(np.ctypeslib.as_array(data, (tokens, width)).copy())
    np.savez(image_file, *found)


def libmtmd_embeddings(text, projector, image, least_tokens=-1):
    """Those of each tile. It runs in a process of its own, since it aborts on a bad file."""
    oracles.linux_only("libmtmd as a shared library")
    library = Path(oracles.program("llama-mtmd-cli")).with_name("libmtmd.so")
    file = projector.with_suffix(".npz")
    np.savez(file, image=image)
    command = [sys.executable, "-m", __name__, library, text, projector, file, least_tokens]
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]
    with np.load(file) as saved:
        return list(saved.values())


if __name__ == "__main__":
    _encode(*sys.argv[1:])
