"""The commands other than convert and verify, on a text model and its projector."""

import shutil

import numpy as np
import pytest

import ggtools
from tests.support import oracles
from tests.support.files import Broken, assert_refused, change_json, cli
from tests.vision.support import CASES, assert_same_projector, picture, transformers_embeddings


@pytest.mark.parametrize("case", CASES)
def test_an_exported_pair_is_the_source_again(seeing, case, tmp_path, out):
    made = seeing(case)
    torch, transformers = oracles.library("torch"), oracles.library("transformers")
    ggtools.export(made.text, tmp_path / "back", mmproj=made.projector)
    loader = transformers.AutoModelForImageTextToText
    model, found = loader.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(found.values()), found
    image = picture(*CASES[case].sizes[0])
    got, expected = (transformers_embeddings(each, image) for each in (model, made.model))
    assert np.allclose(got, expected, atol=1e-4)
    with torch.no_grad():
        got, expected = (each(torch.arange(40, 80)[None]).logits for each in (model, made.model))
    assert torch.allclose(got, expected, atol=1e-3)
    assert all(report.ok for report in ggtools.rank(tmp_path / "back", [made.text, made.projector]))
    assert_same_projector(
        ggtools.convert(tmp_path / "back", out, mmproj="f32").files[1].path, made.projector
    )


def test_export_refuses_a_projector_that_it_cannot_restore(seeing, tmp_path, out):
    made = seeing("gemma3")
    command = "export", made.text, tmp_path / "back", "--mmproj"
    assert_refused(cli(*command, made.text), "not a projector")
    assert_refused(cli(*command, seeing("idefics3").projector), "for a llama model")
    broken = Broken(made.projector)
    broken.set("clip.vision.image_mean", [0.0, 0.0, 0.0])
    assert_refused(cli(*command, broken.save(out)), "image_mean")
    del broken.keys["ggtools.vision"]
    assert_refused(cli(*command, broken.save(out)), "not written by ggtools")


def test_the_source_s_paths_stay_out_of_the_projector(seeing, tmp_path, out):
    folder = shutil.copytree(seeing("gemma3").folder, tmp_path / "model")
    change_json(
        folder / "config.json", lambda c: c["vision_config"].update(_name_or_path="/secret")
    )
    assert b"/secret" not in ggtools.convert(folder, out).files[1].path.read_bytes()


@pytest.mark.parametrize("command", ["size", "modelfile", "export", "convert"])
def test_a_projector_is_not_taken_for_a_text_model(seeing, command, out):
    more = {"size": [], "export": [out.parent / "back"]}.get(command, [out])
    assert_refused(cli(command, seeing("gemma3").projector, *more), "is a projector")


def test_size_adds_the_projector(seeing):
    made = seeing("mistral3")
    planned, written = (ggtools.size(each).projector for each in (made.folder, made.text))
    assert planned.file_sizes["f32"] == made.projector.stat().st_size
    assert written.file_sizes == {made.projector.name: made.projector.stat().st_size}
    assert planned.parameters == written.parameters
    assert "projector, on top of those" in cli("size", made.folder).out


def test_a_modelfile_names_the_projector_when_asked(seeing):
    made = seeing("idefics3")
    assert any("--mmproj" in note for note in ggtools.modelfile(made.text).notes)
    lines = cli("modelfile", made.text, "--mmproj", made.projector).out.splitlines()
    assert lines[:2] == [f'FROM "{made.text}"', f'FROM "{made.projector}"']


def test_edit_types_a_projector_s_keys_and_warns_of_what_breaks_it(seeing, out):
    projector = seeing("gemma3").projector
    result = cli("edit", projector, out, "--set", "clip.use_silu=true")
    assert "would not load" in result.err and "would not load" in cli("dump", out).err
    result = cli("edit", projector, out, "--force", "--set", "clip.vision.image_std=[1, 1, 1]")
    assert result.status == 0 and "would not load" not in result.err
