"""Tiny rerankers and classifiers: llama.cpp and the verifier against transformers."""

import json

import numpy as np
import pytest

import ggtools
from tests.embedders.conftest import RERANKERS
from tests.embedders.support import PAIRS, llama_outputs, their_scores
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli


def tokenizer_of(folder):
    return oracles.library("transformers").AutoTokenizer.from_pretrained(folder)


def pair_ids(folder):
    return tokenizer_of(folder)(*map(list, zip(*PAIRS, strict=True)))["input_ids"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("case", RERANKERS)
def test_llama_cpp_gives_a_cross_encoders_scores(made, case, out):
    report = ggtools.convert(made(case), out, verify=True).files[0].report
    assert report.scores.max_difference < 1e-3
    assert ("token type" in " ".join(report.limits)) == (case == "bert-scores")
    ids, scores = llama_outputs(out, PAIRS)
    assert ids == pair_ids(made(case))
    expected = their_scores(made(case), ids)
    np.testing.assert_allclose(scores, expected, atol=3e-3)

    ggtools.export(out, back := out.with_name("back"))
    assert pair_ids(back) == ids
    np.testing.assert_allclose(their_scores(back, ids), expected, atol=1e-5)


def test_verify_notices_a_dropped_pooler_and_a_wrong_join(made, out):
    folder = made("bert-scores")
    model = ggtools.open(ggtools.convert(folder, out).files[0].path)
    kept = {n: t for n, t in model.tensors.items() if n not in ("cls.weight", "cls.bias")}
    metadata = model.metadata | {"tokenizer.ggml.add_sep_token": True}
    ggtools.save(wrong := out.with_name("wrong.gguf"), kept, metadata)
    faults = " ".join(ggtools.verify(folder, wrong).faults)
    assert "steps after pooling" in faults
    assert "add_sep_token" in faults
    assert_refused(cli("modelfile", out), "Ollama cannot serve")


def test_a_decoder_with_one_score_gives_its_sigmoid(made, out):
    ggtools.convert(made("qwen3-scores"), out, verify=True)
    ids, scores = llama_outputs(out, PAIRS)
    expected = their_scores(made("qwen3-scores"), ids)
    np.testing.assert_allclose(scores[:, :1], sigmoid(expected), atol=2e-3)
    ggtools.export(out, back := out.with_name("back"))
    np.testing.assert_allclose(their_scores(back, ids)[:, :1], expected, atol=1e-5)


@pytest.mark.parametrize("sign", ["task", "card", "modules"])
def test_a_language_model_gives_the_chance_of_yes(copied, out, sign):
    folder = copied("qwen3-chat")
    yes, no = tokenizer_of(folder).convert_tokens_to_ids(["yes", "no"])
    if sign == "card":
        (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    if sign == "modules":
        yes, no = 40, 41
        modules = [{"path": "", "type": "a.Transformer"}, {"path": "1", "type": "a.LogitScore"}]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1").mkdir()
        change_json(folder / "1" / "config.json", true_token_id=yes, false_token_id=no)
    ggtools.convert(folder, out, verify=True, task="rerank" if sign == "task" else None)
    ids, scores = llama_outputs(out, PAIRS)
    prompt = tokenizer_of(folder).convert_ids_to_tokens(ids[0])
    assert prompt.count("<|im_start|>") == 3
    model = oracles.load_in_transformers(folder)
    logits = np.array([oracles.transformers_logits(model, each)[-1] for each in ids])
    np.testing.assert_allclose(scores[:, 0], sigmoid(logits[:, yes] - logits[:, no]), atol=2e-3)


@pytest.mark.parametrize("case", ["bert-scores", "qwen3-scores"])
@pytest.mark.parametrize("method", ["quick", "best"])
def test_a_reranker_is_calibrated(made, out, case, method):
    result = ggtools.convert(made(case), out, "q5_0", calibrate=method, verify=True)
    ids, scores = llama_outputs(out, PAIRS)
    expected = their_scores(made(case), ids)
    expected = sigmoid(expected) if case == "qwen3-scores" else expected
    assert 0 < result.files[0].report.scores.max_difference < 0.3
    np.testing.assert_allclose(scores[:, :1], expected, atol=0.3)


def test_what_cannot_rerank_is_refused(made, sample, out):
    assert_refused(cli("convert", sample, out, "--task", "rerank"), "cannot rerank")
    assert_refused(cli("convert", made("bert"), out, "--task", "rerank"), "embedding model")
    change_json(sample / "config.json", architectures=["LlamaForSequenceClassification"])
    assert_refused(cli("convert", sample, out), "such a head cannot be converted")
