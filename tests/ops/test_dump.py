"""`dump`, judged by the gguf package and llama.cpp."""

import gguf
import numpy as np
import pytest

from tests.support import oracles
from tests.support.files import (
    Broken,
    assert_refused,
    cli,
    gguf_values,
)
from tests.support.places import MINI

UP = "blk.1.ffn_up.weight"


def test_dump_describes_a_gguf_as_the_gguf_package_does(model):
    result, reader = cli("dump", model, "--json").json, gguf.GGUFReader(model)
    assert [(t["name"], t["dimensions"], t["type"]) for t in result["tensors"]] == [
        (t.name, t.shape.tolist(), t.tensor_type.name) for t in reader.tensors
    ]
    assert list(result["metadata"]) == list(gguf_values(model))
    assert (result["architecture"], result["context"], result["warnings"]) == ("llama", 512, [])
    assert result["parameters"] == sum(t.n_elements for t in reader.tensors)
    assert "512 x 256" in cli("dump", model, "--tensor", "1.ffn_down").out


def test_dump_describes_a_folder_and_a_safetensors_file():
    folder, file = (cli("dump", each, "--json").json for each in (MINI, MINI / "model.safetensors"))
    assert (folder["architecture"], folder["context"], folder["bits_per_weight"]) == (
        "llama",
        512,
        16,
    )
    assert folder["tensors"] == file["tensors"]
    assert cli("dump", MINI, "--key", "rope_theta").out == "500000.0\n"


def test_dump_prints_a_whole_key_and_statistics(model, tmp_path):
    assert (
        cli("dump", model, "--key", "tokenizer.chat_template").out
        == gguf_values(model)["tokenizer.chat_template"] + "\n"
    )
    assert_refused(cli("dump", model, "--key", "absent"), "absent")
    assert_refused(cli("dump", model, "--tensor", "absent"), "absent")
    np.save(tmp_path / "x.npy", 1)
    assert_refused(cli("dump", tmp_path / "x.npy"), "neither")
    file = Broken(model)
    file.alter("output_norm.weight", lambda row: np.float32([np.nan, np.inf, -3, 4, *[0] * 252]))
    (tensor,) = cli("dump", file.save(model), "--stats", "--tensor", "output_norm", "--json").json[
        "tensors"
    ]
    assert tensor["stats"] == {
        "minimum": -3,
        "maximum": 4,
        "rms": pytest.approx(5 / 254**0.5),
        "zeros": 252,
        "non_finite": 2,
    }


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: f.tensors.pop(UP), f"{UP} is missing"),
        (lambda f: f.keys.pop("llama.context_length"), "llama.context_length is missing"),
        (lambda f: f.set("tokenizer.ggml.tokens", lambda t: [t[1], *t[1:]]), "twice"),
        (lambda f: f.set("tokenizer.ggml.pre", "nonsense"), "nonsense"),
        (lambda f: f.set("general.name", "phi3"), "Phi-3"),
    ],
)
def test_dump_warns_of_what_llama_cpp_refuses(model, damage, words):
    damage(file := Broken(model))
    result = cli("dump", file.save(model))
    assert result.status == 0
    assert words in result.err
    with pytest.raises(AssertionError):
        oracles.llama_logits(model, "a b c")
