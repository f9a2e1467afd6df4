"""Tiny embedders: llama.cpp and the verifier against sentence-transformers."""

import json

import numpy as np
import pytest

import ggtools
from ggtools.checks.tokens import HARD_TEXTS
from ggtools.model.run import Run
from ggtools.runnable import open_runnable
from tests.embedders.conftest import EMBEDDERS
from tests.embedders.support import (
    TEXTS,
    add_modules,
    cosines,
    llama_outputs,
    save_model,
    save_roberta_bpe,
    their_vectors,
)
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli


def our_vectors(model, sequences):
    network = open_runnable(model).network
    runs = [Run(np.array([ids]), 1) for ids in sequences]
    return np.concatenate([network.head(network.hidden(run), run) for run in runs])


@pytest.mark.parametrize("case", EMBEDDERS)
def test_llama_cpp_and_the_verifier_give_sentence_transformers_vectors(made, case, out):
    report = ggtools.convert(made(case), out, "f32", verify=True).files[0].report
    assert report.vectors.least_cosine > 0.99999
    ids, expected = their_vectors(made(case), TEXTS)
    found_ids, found = llama_outputs(out, TEXTS)
    assert found_ids == ids
    np.testing.assert_allclose(found, expected, atol=1e-2 * expected.std())
    np.testing.assert_allclose(our_vectors(made(case), ids), expected, atol=1e-4 * expected.std())


@pytest.mark.parametrize("case", ["bert", "bert-cased", "bert-unigram", "roberta"])
def test_the_verifier_tokenizes_as_llama_cpp_does(made, case, out):
    ggtools.convert(made(case), out)
    ours = open_runnable(out).tokenizer
    texts = [*HARD_TEXTS, "a" * 120, "x\vy\x85z\u200b [MASK] </s> \x00"]
    assert [ours.before + ours.encode(t) + ours.after for t in texts] == llama_outputs(out, texts)[
        0
    ]


@pytest.mark.parametrize("case", EMBEDDERS)
def test_an_export_gives_the_same_vectors(made, case, out):
    ggtools.convert(made(case), out)
    ggtools.export(out, back := out.with_name("back"))
    ids, expected = their_vectors(made(case), TEXTS)
    found_ids, found = their_vectors(back, TEXTS)
    assert found_ids == ids
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.std())


@pytest.mark.parametrize("case", ["bert", "modernbert", "gemma", "qwen3"])
def test_best_gives_closer_vectors_than_no_calibration(made, case, out):
    _, expected = their_vectors(made(case), HARD_TEXTS[:6])
    errors = {}
    for method in ("none", "quick", "best"):
        result = ggtools.convert(made(case), out, "q4_0", calibrate=method, force=True, verify=True)
        assert not [note for note in result.notes if "from the norms" in note]
        errors[method] = 1 - cosines(llama_outputs(out, HARD_TEXTS[:6])[1], expected).mean()
    assert errors["best"] < errors["none"]


@pytest.mark.parametrize("case", ["roberta", "gemma"])
def test_size_is_that_of_the_file(made, case, out):
    ggtools.convert(made(case), out, "q8_0")
    size = ggtools.size(made(case))
    assert size.file_sizes["q8_0"] == out.stat().st_size
    assert size.kv_bytes_per_token == 0


@pytest.mark.parametrize(
    ("case", "key", "value", "words"),
    [
        ("bert", "bert.pooling_type", 2, "pooling is mean in the source but cls"),
        ("bert", "bert.attention.causal", True, "attention.causal"),
        ("bert", "tokenizer.ggml.seperator_token_id", 9, "texts end with"),
        ("bert-cased", "tokenizer.ggml.normalizer.lowercase", True, "token ids differ"),
        ("bert-unigram", "tokenizer.ggml.remove_extra_whitespaces", False, "token ids differ"),
        ("modernbert", "modern-bert.attention.sliding_window", 4, "sliding window"),
        ("gemma", "gemma-embedding.attention.sliding_window", 4, "sliding window"),
        ("qwen3", "qwen3.pooling_type", 0, "but the file is a language model"),
        ("qwen3", "tokenizer.ggml.add_eos_token", False, "texts end with"),
    ],
)
def test_verify_notices_a_wrong_key(made, out, case, key, value, words):
    model = ggtools.open(ggtools.convert(made(case), out).files[0].path)
    stored = type(model.metadata[key])(value)
    ggtools.save(
        wrong := out.with_name("wrong.gguf"), model.tensors, model.metadata | {key: stored}
    )
    assert words in " ".join(ggtools.verify(made(case), wrong).faults)


def test_verify_notices_dropped_dense_modules(made, out):
    model = ggtools.open(ggtools.convert(made("gemma"), out).files[0].path)
    kept = {name: tensor for name, tensor in model.tensors.items() if "dense" not in name}
    ggtools.save(wrong := out.with_name("wrong.gguf"), kept, model.metadata)
    result = cli("verify", made("gemma"), wrong)
    assert result.status == 1
    assert "steps after pooling" in result.out
    assert "cosine similarity" in result.out


def test_a_folder_as_sentence_transformers_saves_it_today(made, out):
    library = oracles.library("sentence_transformers")
    library.SentenceTransformer(str(made("gemma")), device="cpu").save(str(out.with_name("new")))
    ggtools.convert(out.with_name("new"), out, verify=True)
    expected = their_vectors(made("gemma"), TEXTS)[1]
    assert cosines(llama_outputs(out, TEXTS)[1], expected).min() > 0.9999


def test_vocab_txt_alone_gives_the_same_file(copied, out):
    folder = copied("bert-cased")
    ggtools.convert(folder, out)
    (folder / "tokenizer.json").unlink()
    vocabulary = folder / "vocab.txt"
    vocabulary.write_bytes(b"\xef\xbb\xbf" + vocabulary.read_bytes().replace(b"\n", b"\r\n"))
    assert (
        ggtools.convert(folder, out.with_name("b.gguf")).files[0].path.read_bytes()
        == out.read_bytes()
    )


def test_the_task_can_be_stated(copied, made, out):
    folder = copied("qwen3")
    (folder / "modules.json").unlink()
    assert cli("convert", folder, out, "--task", "Embed").status == 0
    assert ggtools.verify(made("qwen3"), out).ok
    assert ggtools.verify(folder, out, task="embed").ok
    assert_refused(cli("convert", folder, out, "--force", "--task", "chat"), "unknown task")
    assert_refused(cli("convert", out, out.with_name("b.gguf"), "--task", "embed"), "--task")
    assert_refused(cli("generate", out, "Hello"), "writes no text")


def test_prompts_are_noted_and_exported(copied, out):
    folder = copied("bert")
    name = "config_sentence_transformers.json"
    change_json(folder / name, prompts={"query": "query: ", "document": ""})
    assert "query 'query: '" in " ".join(ggtools.convert(folder, out).notes)
    ggtools.export(out, out.with_name("back"))
    assert json.loads((out.with_name("back") / name).read_text())["prompts"]["query"] == "query: "
    change_json(folder / "1_Pooling/config.json", include_prompt=False)
    assert_refused(cli("convert", folder, out, "--force"), "include_prompt")


@pytest.mark.parametrize(
    ("case", "file", "changes", "words"),
    [
        ("gemma", "2_Dense/config.json", {"activation_function": "torch.nn.Tanh"}, "linear"),
        ("gemma", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("bert", "1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "absolute"),
        ("bert", "config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("bert", "config.json", {"architectures": ["BertForTokenClassification"]}, "no such head"),
        ("bert", "tokenizer_config.json", {"tokenize_chinese_chars": False}, "as BERT does"),
        ("bert-unigram", "sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("bert-unigram", "tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("nomic", "config.json", {"prenorm": True}, "prenorm"),
    ],
)
def test_what_would_change_the_vectors_is_refused(copied, out, case, file, changes, words):
    folder = copied(case)
    change_json(folder / file, **changes)
    assert_refused(cli("convert", folder, out), words)


def test_do_lower_case_is_done_by_a_cased_wordpiece(copied, out):
    folder = copied("bert-cased")
    change_json(folder / "sentence_bert_config.json", do_lower_case=True)
    ggtools.convert(folder, out, "f32", verify=True)
    texts = ["The CAF\xc9 of John"]
    assert llama_outputs(out, texts)[0] == their_vectors(folder, texts)[0]


def test_a_pruned_modernbert_keeps_its_irregular_layers(tmp_path, out):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    settings = {"num_hidden_layers": 3, "layer_types": kinds}
    folder = save_model(tmp_path / "model", "modernbert", save_roberta_bpe, **settings)
    add_modules(folder, "mean_tokens")
    ggtools.convert(folder, out, "f32", verify=True)
    ggtools.export(out, back := tmp_path / "back")
    expected = their_vectors(folder, TEXTS)[1]
    for found in (llama_outputs(out, TEXTS)[1], their_vectors(back, TEXTS)[1]):
        np.testing.assert_allclose(found, expected, atol=1e-2 * expected.std())
