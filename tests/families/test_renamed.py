"""`--family`: a renamed copy of a known family."""

import shutil

import numpy as np
import pytest

import ggtools
from tests.support.files import assert_refused, change_json, change_weights, cli
from tests.support.places import MINI

RENAMED = {
    "model_type": "acme",
    "architectures": ["AcmeForCausalLM"],
    "auto_map": {"AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM"},
}
NOTE = "its own code was not read"


@pytest.fixture
def clone(sample):
    change_json(sample / "config.json", **RENAMED)
    return sample


def test_every_command_takes_the_clone_as_its_family(clone, out):
    result = ggtools.convert(clone, out, "q8_0", family="Llama", verify=True)
    assert NOTE in result.notes[0]
    assert ggtools.verify(MINI, out).ok
    for arguments in (
        ("verify", clone, out),
        ("size", clone),
        ("size", clone / "config.json"),
        ("calibrate", clone, out.with_name("imatrix.gguf"), "--tokens", 64),
    ):
        result = cli(*arguments, "--family", "llama")
        assert result.status == 0
        assert NOTE in " ".join((result.out + result.err).split())
    ours = ggtools.generate(clone, "The", max_tokens=3, family="llama")
    assert ours.ids == ggtools.generate(MINI, "The", max_tokens=3).ids


def test_a_spare_tensor_is_refused_and_ends_the_suggestion(clone, out):
    assert_refused(cli("convert", clone, out), "acme", "--family llama")
    ggtools.convert(clone, out, family="llama")
    spare = {"model.layers.0.self_attn.gamma": np.ones(4, "f4")}
    change_weights(clone, lambda tensors: tensors.update(spare))
    other = out.with_name("other.gguf")
    for arguments in (("convert", clone, other), ("verify", clone, out), ("generate", clone, "a")):
        assert_refused(cli(*arguments, "--family", "llama"), "self_attn.gamma")
    assert "--family" not in cli("convert", clone, other).err


@pytest.mark.parametrize(
    ("case", "family"),
    [
        ("qwen2", "qwen2"),
        ("gemma2", "gemma2"),
        ("mistral", "mistral"),
        ("gemma4-wrapped", "gemma4"),
    ],
)
def test_the_suggested_family_gives_the_originals_model(tiny, tmp_path, out, case, family):
    def rename(config):
        config.update(RENAMED)
        config.get("text_config", {})["model_type"] = "acme_text"

    clone = shutil.copytree(tiny(case), tmp_path / "clone")
    change_json(clone / "config.json", rename)
    assert_refused(cli("convert", clone, out), f"--family {family}\n")
    ggtools.convert(clone, out, family=family, verify=True)
    assert ggtools.verify(tiny(case), out).ok


def test_a_wrong_use_is_refused(clone, model):
    assert_refused(cli("size", clone, "--family", "lama"), "unknown family", "llama")
    other = model.with_name("other.gguf")
    for arguments in (("size", model), ("convert", model, other), ("verify", model, model)):
        assert_refused(cli(*arguments, "--family", "llama"), "needs a model's folder")
    change_json(clone / "config.json", text_config={"hidden_size": 8})
    assert_refused(cli("size", clone, "--family", "llama"), "multimodal")
