"""Folders that hold more than their model_type says: own code, embedders and rerankers."""

import json

import numpy as np
import pytest

import ggtools
from tests.support.files import assert_refused, change_json, change_weights, cli


def notes(folder, out):
    return " ".join(ggtools.convert(folder, out, force=True).notes)


def add_modules(folder, *kinds, **pooling):
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(("Transformer", *kinds))
    ]
    (folder / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
    (folder / "1_Pooling").mkdir()
    change_json(folder / "1_Pooling" / "config.json", **pooling)


@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "AutoModel"])
def test_code_for_another_class_is_refused(sample, out, loader):
    change_json(sample / "config.json", auto_map={loader: "modeling_looped.LoopedLlamaForCausalLM"})
    assert_refused(cli("convert", sample, out), "auto_map", "LoopedLlamaForCausalLM")


@pytest.mark.parametrize("home", ["", "some/repo--"])
def test_a_copy_of_transformers_class_converts_with_a_note(sample, out, home):
    assert "auto_map" not in notes(sample, out)
    clean = out.read_bytes()
    code = {"AutoModelForCausalLM": f"{home}modeling_llama.LlamaForCausalLM"}
    change_json(sample / "config.json", auto_map=code)
    assert "modeling_llama.LlamaForCausalLM, which is never run" in notes(sample, out)
    assert out.read_bytes() == clean


@pytest.mark.parametrize(
    ("pooling", "name"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, "last"),
        ({"pooling_mode": "mean"}, "mean"),
    ],
)
def test_an_embedder_is_told_its_pooling(sample, out, pooling, name):
    add_modules(sample, "Pooling", "Normalize", **pooling)
    assert f"--pooling {name}" in notes(sample, out)


@pytest.mark.parametrize(
    ("kinds", "pooling", "words"),
    [
        (("Pooling", "LayerNorm"), {"pooling_mode": "mean"}, "LayerNorm"),
        (("Pooling",), {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
    ],
)
def test_an_embedder_that_would_give_other_vectors_is_refused(sample, out, kinds, pooling, words):
    add_modules(sample, *kinds, **pooling)
    assert_refused(cli("convert", sample, out), words)


@pytest.mark.parametrize("text", ["", "{}", "[1]", "[{"])
def test_a_broken_list_of_modules_is_refused(sample, out, text):
    (sample / "modules.json").write_text(text)
    assert_refused(cli("convert", sample, out), "modules.json")


def test_a_reranker_is_told_by_its_card_its_modules_or_its_name(sample, out):
    assert "reranker" not in notes(sample, out)
    (sample / "README.md").write_bytes(b"---\r\npipeline_tag: text-ranking\r\n---\r\n\xff")
    assert "reranker" in notes(sample, out)
    (sample / "README.md").unlink()
    add_modules(sample, "LogitScore")
    assert "reranker" in notes(sample, out)
    (sample / "modules.json").unlink()
    assert "reranker" in notes(sample.rename(sample.with_name("Tiny-Reranker")), out)


def test_a_classifier_is_refused(sample, out):
    change_weights(sample, lambda tensors: tensors | {"score.weight": np.ones((1, 256), "f4")})
    assert_refused(cli("convert", sample, out), "score.weight", "classifier")
