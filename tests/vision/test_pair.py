"""A text model and its projector, from one command."""

import json
import multiprocessing
import re
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ggtools
from tests.support import oracles
from tests.support.files import Broken, assert_refused, change_json, change_weights, cli
from tests.support.places import MINI

MATRIX = "model.vision_model.encoder.layers.1.mlp.fc1.weight"


@pytest.fixture
def folder(seeing, tmp_path):
    return shutil.copytree(seeing("idefics3").folder, tmp_path / "model")


def written(place):
    return sorted(path.name for path in place.glob("*.gguf"))


def test_one_command_writes_both_and_says_how_to_run_them(folder, out):
    result = cli("convert", folder, out, "--quant", "q4_k", "--verify")
    projector = out.with_name(f"mmproj-{out.name}")
    assert result.status == 0 and "left out" not in result.err
    assert re.search(rf"llama-server -m .*{out.name}'? --mmproj .*{projector.name}", result.out)
    assert set(oracles.tensor_types(projector).values()) == {"F16", "F32"}
    checked = cli("verify", folder, projector, out)
    assert checked.status == 0 and checked.out.count("faithful to its source") == 2
    assert "a generated image's embeddings differ by" in checked.out


def test_a_ladder_shares_one_projector_which_comes_last(folder, tmp_path):
    planned = ggtools.convert(folder, tmp_path / "m-{quant}.gguf", ["q8_0", "q4_0"], dry_run=True)
    assert not written(tmp_path)
    files = ggtools.convert(folder, tmp_path / "m-{quant}.gguf", ["q8_0", "q4_0"]).files
    assert [f.path.name for f in files] == ["m-q8_0.gguf", "m-q4_0.gguf", "mmproj-m-f16.gguf"]
    assert [file.is_projector for file in files] == [False, False, True]
    assert planned.files[-1].size == files[-1].path.stat().st_size


def test_no_mmproj_writes_the_text_alone(folder, out):
    result = cli("convert", folder, out, "--no-mmproj")
    assert written(out.parent) == [out.name] and "left out: connector, vision_model" in result.err


def test_requests_that_cannot_be_met_are_refused(folder, seeing, out):
    assert_refused(cli("convert", folder, out, "--mmproj", "q4_k"), "f16, bf16")
    assert_refused(cli("convert", folder, out, "--mmproj", "f16", "--no-mmproj"), "contradict")
    assert_refused(cli("convert", MINI, out, "--mmproj", "f16"), "no vision_config")
    assert_refused(cli("convert", seeing("idefics3").text, out, "--mmproj", "f16"), "folder")
    assert_refused(cli("verify", MINI, seeing("idefics3").projector), "no vision_config")
    assert_refused(cli("verify", seeing("idefics3").text, seeing("idefics3").projector), "folder")
    assert not written(out.parent)


def test_a_projector_that_exists_is_kept(folder, out):
    projector = out.with_name(f"mmproj-{out.name}")
    projector.write_text("mine")
    assert_refused(cli("convert", folder, out), projector.name)
    assert projector.read_text() == "mine" and not out.exists()


def _set(value, where=(3, 5)):
    return lambda folder: change_weights(folder, lambda t: t[MATRIX].__setitem__(where, value))


def _vision(**values):
    def change(folder):
        change_json(folder / "config.json", lambda config: config["vision_config"].update(values))

    return change


def _without(word):
    return lambda f: change_weights(f, lambda t: {n: x for n, x in t.items() if word not in n})


ODDITIES = {
    "preprocessor_config.json": lambda f: (f / "preprocessor_config.json").unlink(),
    "image_std": lambda f: change_json(f / "preprocessor_config.json", image_std=[1, 0, 1]),
    "missing tensors": _without("vision_model"),
    "mlp.fc1.weight": _without(MATRIX),
    "hidden_act": _vision(hidden_act="relu"),
    "call for": _vision(intermediate_size=128),
    "patch_size": _vision(patch_size=[8, 8]),
    "NaN": _set(np.nan),
    "all zeros": _set(0, ...),
}


@pytest.mark.parametrize("cause", ODDITIES)
def test_an_odd_encoder_costs_only_the_projector(folder, cause, out):
    ODDITIES[cause](folder)
    assert_refused(cli("convert", folder, out, "--mmproj", "f16"), cause)
    notes = ggtools.convert(folder, out, verify=True).notes
    assert written(out.parent) == [out.name]
    assert any("no projector" in note and cause in note for note in notes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_that_overflows_f16_becomes_bf16(folder, dtype, out):
    _set(-1e5)(folder)
    library = oracles.library("safetensors.torch")
    tensors = library.load_file(folder / "model.safetensors")
    kind = getattr(oracles.library("torch"), dtype)
    library.save_file({n: t.to(kind) for n, t in tensors.items()}, folder / "new.safetensors")
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    projector = ggtools.convert(folder, out, verify=True).files[-1]
    assert [t.name for t in projector.tensors if t.type == "BF16"] == ["v.blk.1.ffn_up.weight"]


def test_the_processor_of_transformers_5_overrules_the_older_file(folder, seeing, out):
    older = folder / "preprocessor_config.json"
    change_json(folder / "processor_config.json", image_processor=json.loads(older.read_text()))
    change_json(older, image_mean=[0, 0, 0])
    projector = ggtools.convert(folder, out, mmproj="f32").files[-1]
    assert projector.path.read_bytes() == seeing("idefics3").projector.read_bytes()


def test_an_audio_tower_is_left_out_with_a_note(seeing, tmp_path, out):
    folder = shutil.copytree(seeing("gemma4").folder, tmp_path / "model")
    change_weights(folder, lambda t: t | {"model.audio_tower.norm.weight": np.ones(4, "f4")})
    result = ggtools.convert(folder, out)
    assert result.files[-1].is_projector
    assert "only text and images are converted; left out: audio_tower" in result.notes


@pytest.mark.parametrize(
    ("key", "value"),
    [("n_deepstack_layers", 1), ("rope.dimension_sections", [12, 11, 11, 0])],
)
def test_a_text_file_that_takes_images_wrongly_fails_beside_its_projector(seeing, key, value, out):
    made = seeing("qwen3-vl")
    broken = Broken(made.text)
    broken.set(f"qwen3vl.{key}", value)
    text, projector = ggtools.rank(made.folder, [broken.save(out), made.projector])
    assert text.ok and "does not go with" in projector.faults[0]


def test_smolvlm_names_the_colour_of_a_drawn_shape(tmp_path):
    folder = oracles.hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    text, projector = ggtools.convert(folder, tmp_path / "smol.gguf", "q4_k", verify=True).files
    y, x = np.ogrid[:64, :512]
    image = np.full((64, 512, 3), 255, np.uint8)  # So flat that it makes one row of tiles.
    image[np.hypot(x - 256, y - 32) < 30] = 0, 160, 0
    drawing = tmp_path / "disc.ppm"
    drawing.write_bytes(b"P6 512 64 255\n" + image.tobytes())
    files = "-m", text.path, "--mmproj", projector.path, "--image", drawing
    question = "-p", "What color is the circle?", "--temp", 0, "-n", 12, "--no-warmup"
    assert b"green" in oracles.run("llama-mtmd-cli", *files, *question).stdout.lower()


@pytest.mark.parametrize("case", ["mistral3", "gemma4-clipped", "gemma4-unified", "qwen2.5-vl"])
def test_other_processes_write_the_same_projector(seeing, case, out):
    made = seeing(case)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        files = ggtools.convert(made.folder, out, "f32", mmproj="f32", executor=executor).files
    assert files[1].path.read_bytes() == made.projector.read_bytes()


@pytest.mark.parametrize("method", ["fp8", "awq", "gptq", "bitsandbytes"])
def test_a_float_encoder_in_a_quantized_model_is_converted(folder, method, out):
    settings = {"quant_method": method, "bits": 4, "group_size": 128, "load_in_4bit": True}
    change_json(folder / "config.json", quantization_config=settings)
    assert ggtools.convert(folder, out, verify=True).files[-1].is_projector
