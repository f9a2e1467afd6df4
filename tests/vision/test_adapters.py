"""Adapters that train an image encoder."""

import copy

import numpy as np
import pytest

import ggtools
from tests.support import oracles
from tests.support.files import assert_refused, cli
from tests.vision.support import CASES, libmtmd_embeddings, picture, transformers_embeddings

ADAPTERS = {
    "text and tower": ("gemma3", {"target_modules": ["q_proj", "fc1", "patch_embedding"]}),
    "tower alone": ("qwen2.5-vl", {"target_modules": ["qkv", "proj"], "use_dora": True}),
    "renamed modules": ("lfm3-vl", {"target_modules": ["patch_embed", "in_proj", "linear_1"]}),
    "projector saved whole": (
        "mistral3",
        {"target_modules": ["k_proj"], "modules_to_save": ["multi_modal_projector"]},
    ),
}


def trained(model, folder, settings):
    peft, torch = oracles.library("peft"), oracles.library("torch")
    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=4, **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape)
    adapted.save_pretrained(folder)
    return adapted.eval().get_base_model()


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_projector_computes_what_peft_does(seeing, name, tmp_path, out):
    case, settings = ADAPTERS[name]
    made = seeing(case)
    adapter = tmp_path / "adapter"
    model = trained(made.model, adapter, settings)
    files = ggtools.convert(made.folder, out, lora=adapter, mmproj="f32", verify=True).files
    image = picture(*CASES[case].sizes[0])
    expected = transformers_embeddings(model, image)
    (got,) = libmtmd_embeddings(files[0].path, files[1].path, image)
    assert abs(got - expected).max() < 4e-3 * expected.std()
    assert not np.allclose(transformers_embeddings(made.model, image), expected, atol=0.1)
    assert not ggtools.verify(made.folder, made.projector, lora=adapter).ok


def test_without_a_projector_the_loss_is_told(seeing, tmp_path, out):
    made = seeing("gemma3")
    trained(made.model, tmp_path / "tower", {"target_modules": ["fc1"]})
    trained(made.model, tmp_path / "both", {"target_modules": ["q_proj"]})
    command = "convert", made.folder, out, "--no-mmproj", "--lora"
    assert_refused(cli(*command, tmp_path / "tower"), "changes nothing", "vision_tower")
    both = "convert", made.folder, out, "--lora", tmp_path / "both"
    assert_refused(cli(*both, "--adapter", "--mmproj", "f16"), "--adapter")
    assert "changes to vision_tower go only into" in cli(*command, tmp_path / "both").err
