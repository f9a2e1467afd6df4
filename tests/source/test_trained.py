"""What trainers leave: an adapter that names its base, and a run's folder of checkpoints."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggtools
from tests.support.files import assert_refused, change_json, change_weights, cli, read_gguf
from tests.support.places import MINI

_QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def save_adapter(folder, base=MINI, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    outputs, inputs = ggtools.open(MINI).tensors["model.layers.0.self_attn.q_proj.weight"].shape
    random = np.random.default_rng(seed)
    tensors = {
        f"{_QUERY}.lora_A.weight": random.normal(0, 0.1, (8, inputs)).astype("f4"),
        f"{_QUERY}.lora_B.weight": random.normal(0, 0.1, (outputs, 8)).astype("f4"),
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    change_json(folder / "adapter_config.json", base_model_name_or_path=base and str(base))
    return folder


def save_run(run, best=None):
    for step in (90, 200, 1000):
        checkpoint = save_adapter(run / f"checkpoint-{step}", seed=step)
        change_json(checkpoint / "trainer_state.json", best_model_checkpoint=best)
    return run


def assert_holds(out, adapter):
    expected = ggtools.convert(MINI, out.with_name("expected.gguf"), lora=adapter).files[0].path
    name = "blk.0.attn_q.weight"
    assert np.array_equal(read_gguf(out)[1][name][0], read_gguf(expected)[1][name][0])


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_is_merged_into_the_base_that_it_names(tmp_path, out, with_config):
    adapter = save_adapter(tmp_path / "adapter")
    if with_config:
        shutil.copy(MINI / "config.json", adapter)
    assert str(MINI) in cli("convert", adapter, out).err
    assert_holds(out, adapter)
    assert cli("verify", adapter, out).status == 0
    assert cli("verify", MINI, out).status == 1


@pytest.mark.parametrize("base", [None, "", "/no/such/folder", MINI / "config.json"])
def test_a_base_that_cannot_be_found_is_refused(tmp_path, out, base):
    adapter = save_adapter(tmp_path / "adapter", base)
    assert_refused(cli("convert", adapter, out), "base_model_name_or_path", "--base")


def test_an_adapter_is_no_base(tmp_path, out):
    first = save_adapter(tmp_path / "first")
    second = save_adapter(tmp_path / "second", first)
    assert_refused(cli("convert", second, out), "not a whole model")
    assert_refused(cli("convert", first, out, "--lora", second), "cannot be the base")


@pytest.mark.parametrize(
    ("best", "step", "words"),
    [
        (None, 1000, "last checkpoint is used: checkpoint-1000"),
        ("/elsewhere/run/checkpoint-200", 200, "best checkpoint is used: checkpoint-200"),
        ("C:\\run\\checkpoint-90", 90, "best checkpoint is used: checkpoint-90"),
        ("run/checkpoint-10", 1000, "its best, checkpoint-10, is gone"),
    ],
)
def test_a_run_gives_its_best_checkpoint_or_else_its_last(tmp_path, out, best, step, words):
    run = save_run(tmp_path / "run", best)
    (run / "checkpoint-1100").mkdir()  # The run stopped while it was saving.
    assert words in cli("convert", run, out).err
    assert_holds(out, run / f"checkpoint-{step}")
    assert ggtools.verify(run, out).ok
    assert ggtools.verify(MINI, out, lora=run).ok


def test_a_runs_final_adapter_comes_before_its_checkpoints(tmp_path, out):
    run = save_adapter(save_run(tmp_path / "run"), seed=5)
    assert "checkpoint" not in cli("convert", run, out).err.replace(str(tmp_path), "")
    assert_holds(out, save_adapter(tmp_path / "same", seed=5))


def test_a_run_of_whole_models_is_named_after_the_run(tmp_path, out):
    for step in (5, 10):
        shutil.copytree(MINI, tmp_path / "tuned" / f"checkpoint-{step}")
    last = tmp_path / "tuned" / "checkpoint-10"
    change_weights(last, lambda tensors: {name: 2 * each for name, each in tensors.items()})
    ggtools.convert(tmp_path / "tuned", out)
    assert ggtools.verify(last, out).ok
    assert read_gguf(out)[0]["general.name"][0] == "Tuned"
