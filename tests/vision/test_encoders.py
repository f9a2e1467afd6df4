"""Each family's projector, against transformers and libmtmd."""

import copy
import shutil
import subprocess

import numpy as np
import pytest

import ggtools
from ggtools.families.common.vision.config import load_vision
from ggtools.families.common.vision.runtime import projector_graph
from ggtools.families.common.vision.source import tower_from_source
from ggtools.formats.locate import open_gguf
from ggtools.runnable import open_runnable
from tests.support import oracles
from tests.support.files import Broken, change_json, change_weights
from tests.support.logits import TEXT, assert_close, our_logits
from tests.vision import support
from tests.vision.support import CASES, assert_same_projector, picture, transformers_embeddings

every_case = pytest.mark.parametrize("case", CASES)
each_graph = pytest.mark.parametrize(
    "case",
    [
        "idefics3",
        "gemma3",
        "gemma4-clipped",
        "gemma4-unified",
        "mistral3",
        "qwen2-vl",
        "qwen2.5-vl",
        "qwen3-vl",
        "lfm2-vl",
        "lfm3-vl",
    ],
)
TILED = ("idefics3", "smolvlm")


def error(got, expected):
    """The largest difference, in standard deviations."""
    assert got.shape == expected.shape
    return abs(got - expected).max() / expected.std()


@every_case
def test_libmtmd_embeds_images_as_transformers_does(seeing, case):
    """Its convolution rounds pixels to F16, and its GELU is a table in F16."""
    made = seeing(case)
    for size in CASES[case].sizes:
        if case in TILED:
            size = size[0] * 96 // size[1], 96
        image = picture(*size)
        least = 1 if case.startswith(("gemma4", "lfm2")) else -1
        chunks = support.libmtmd_embeddings(made.text, made.projector, image, least)
        tiles = [image]
        if case in TILED:
            tiles = [image[y : y + 48, x : x + 48] for y in range(0, size[0], 48) for x in (0, 48)]
            chunks.pop()  # The whole image, made smaller.
        expected = np.concatenate([transformers_embeddings(made.model, tile) for tile in tiles])
        assert error(np.concatenate(chunks), expected) < 3e-3


def test_libmtmd_cuts_lfm2_s_own_tiles(seeing):
    made = seeing("lfm2-vl")
    image = picture(384, 384)
    *chunks, _thumbnail = support.libmtmd_embeddings(made.text, made.projector, image)
    tiles = [image[y : y + 128, x : x + 128] for y in (0, 128, 256) for x in (0, 128, 256)]
    expected = np.concatenate([transformers_embeddings(made.model, tile) for tile in tiles])
    assert error(np.concatenate(chunks), expected) < 5e-3


def test_lfm2_s_other_token_limits_are_noted(seeing, tmp_path, out):
    folder = shutil.copytree(seeing("lfm2-vl").folder, tmp_path / "model")
    change_json(folder / "preprocessor_config.json", max_image_tokens=512)
    result = ggtools.convert(folder, out, verify=True)
    assert any("--image-max-tokens 512" in note for note in result.notes)
    assert any("max_pixels" in limit for limit in result.files[-1].report.limits)


@pytest.mark.parametrize(
    ("case", "file", "key", "value"),
    [
        ("lfm2-vl", "config.json", "projector_bias", False),
        ("lfm2-vl", "config.json", "projector_hidden_act", "relu"),
        ("lfm2-vl", "preprocessor_config.json", "min_tiles", 10),
        ("lfm3-vl", "preprocessor_config.json", "resample", 1),
    ],
)
def test_lfm_settings_that_llama_cpp_lacks_are_refused(seeing, case, file, key, value, tmp_path):
    folder = shutil.copytree(seeing(case).folder, tmp_path / "model")
    change_json(folder / file, **{key: value})
    with pytest.raises(ggtools.GGToolsError, match=key):
        ggtools.convert(folder, tmp_path / "out.gguf", mmproj="f16")


@every_case
def test_both_of_the_verifier_s_readings_embed_as_transformers_does(seeing, case):
    made = seeing(case)
    source = tower_from_source(load_vision(open_runnable(made.folder).origin))
    file = projector_graph(open_gguf(made.projector)).tower()
    for size in CASES[case].sizes[: 1 if case in TILED else 2]:
        image = picture(*size)
        expected = transformers_embeddings(made.model, image)
        colours = (image / 255).astype(np.float32)
        assert error(source.embed(colours, 1), expected) < 2e-4
        assert error(file.embed(colours, 1), expected) < 3e-3  # GELU's tanh form.


@each_graph
@pytest.mark.parametrize("kind", ["bf16", "q8_0"])
def test_every_type_passes_verify_and_runs(seeing, case, kind, out):
    made = seeing(case)
    text, projector = ggtools.convert(made.folder, out, "q8_0", mmproj=kind, verify=True).files
    assert text.report.ok and projector.report.ok
    assert 0 < projector.report.image_error < 0.1
    image = picture(*CASES[case].sizes[0])
    if case in TILED:  # A flat image, so that resizing leaves it alone.
        image[:] = image[0, 0]
    least = 1 if case.startswith(("gemma4", "lfm2")) else -1
    got = support.libmtmd_embeddings(made.text, projector.path, image, least)[-1]
    expected = transformers_embeddings(made.model, image)
    assert np.linalg.norm(got - expected) < 0.15 * np.linalg.norm(expected)


def _as_released(tensors):
    """SigLIP's towers had one more level before transformers 5."""
    return {n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in tensors.items()}


@every_case
def test_released_names_and_those_of_transformers_5_give_one_file(seeing, case, tmp_path, out):
    made = seeing(case)
    folder = support.save_model(tmp_path / "model", case, made.model, save_original_format=False)
    if case in ("gemma3", "lfm2-vl"):
        assert not any("vision_model" in name for name in ggtools.open(folder).tensors)
        change_weights(folder, _as_released)
    files = ggtools.convert(folder, out, "f32", mmproj="f32", verify=True).files
    assert files[0].path.read_bytes() == made.text.read_bytes()
    assert_same_projector(files[1].path, made.projector)


@each_graph
def test_any_misspelt_or_changed_tensor_fails_verify(seeing, case, out):
    made = seeing(case)
    whole = Broken(made.projector)
    for name in (name for name in whole.tensors if ".blk." not in name or ".blk.1." in name):
        misspelt = copy.deepcopy(whole)
        misspelt.tensors[f"{name}_"] = misspelt.tensors.pop(name)
        changed = copy.deepcopy(whole)
        changed.alter(name, lambda values: values * 0.98)
        for broken in (misspelt, changed):
            assert not ggtools.verify(made.folder, broken.save(out)).ok, name


def _another(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return {"bilinear": "bicubic", "bicubic": "bilinear"}[value]
    return [each * 2 + 0.1 for each in value] if isinstance(value, list) else value * 2


@each_graph
def test_any_changed_setting_fails_verify(seeing, case, out):
    made = seeing(case)
    unread = ["feed_forward_length", "projector_type"]
    if case not in (*TILED, "gemma3"):
        unread.append(".image_size")
    if case.startswith("gemma4"):
        unread.append("use_gelu")
    if case == "gemma4-unified":
        unread += ["block_count", "head_count"]
    for key in Broken(made.projector).keys:
        if key.startswith("clip.") and not key.endswith(tuple(unread)):
            broken = Broken(made.projector)
            broken.set(key, _another)
            assert not ggtools.verify(made.folder, broken.save(out)).ok, key


@pytest.mark.parametrize(
    "case", ["idefics3", "pixtral", "gemma4-unified", *(c for c in CASES if "-vl" in c)]
)
def test_the_text_model_runs_and_exports(seeing, case, out):
    made = seeing(case)
    torch = oracles.library("torch")
    ids, logits = oracles.llama_logits(made.text, TEXT)
    with torch.no_grad():
        expected = made.model(torch.tensor([list(ids)])).logits[0].numpy()
    assert_close(logits, expected, 2e-2)
    assert_close(our_logits(made.folder, ids), expected, 1e-3)
    ggtools.export(made.text, out.parent / "back")
    assert_close(oracles.transformers_logits(out.parent / "back", ids), expected, 1e-3)


def test_the_flat_config_of_released_qwen2_vl_gives_the_same_files(seeing, tmp_path, out):
    made = seeing("qwen2.5-vl")

    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        config |= {key: value for key, value in text.items() if key != "model_type"}
        config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}

    folder = shutil.copytree(made.folder, tmp_path / "model")
    change_json(folder / "config.json", flatten)
    change_json(folder / "preprocessor_config.json", size=None, min_pixels=1024, max_pixels=90000)
    files = ggtools.convert(folder, out, "f32", mmproj="f32", verify=True).files
    assert files[0].path.read_bytes() == made.text.read_bytes()
    assert_same_projector(files[1].path, made.projector)


def test_the_transposed_experts_of_released_qwen3_vl_give_the_same_file(seeing, tmp_path, out):
    made = seeing("qwen3-vl-moe")
    folder = shutil.copytree(made.folder, tmp_path / "model")

    def turn(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = np.ascontiguousarray(tensors[name].swapaxes(1, 2))

    change_weights(folder, turn)
    ggtools.convert(folder, out, "f32", verify=True)
    assert out.read_bytes() == made.text.read_bytes()


def test_the_projector_of_llama_cpp_s_converter_passes_verify(seeing, out):
    folder = seeing("qwen3-vl").folder
    command = [*oracles.converter_command(folder, out, "f16"), "--mmproj"]
    subprocess.run(command, check=True, capture_output=True)
    (projector,) = out.parent.glob("*.gguf")
    assert ggtools.verify(folder, projector).faults == ()
