"""`repair`, and the fixes that `verify` gives."""

import shlex

import gguf
import numpy as np
import pytest

import ggtools
from ggtools.checks.fixes import Fixes
from ggtools.formats.checkpoint import Checkpoint
from tests.support import oracles
from tests.support.files import (
    Broken,
    assert_refused,
    change_json,
    change_weights,
    cli,
    gguf_values,
    read_gguf,
)
from tests.support.places import MINI

WRONG = {
    "llama.rope.freq_base": 10000,
    "llama.rope.scaling.type": "linear",
    "llama.rope.scaling.factor": 4,
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.eos_token_id": 5,
}


def tensor_bytes(path):
    return {name: (data.tobytes(), kind) for name, (data, kind) in read_gguf(path)[1].items()}


@pytest.fixture
def broken(model):
    path = model.with_name("broken.gguf")
    return ggtools.edit(model, path, set=WRONG, remove=["tokenizer.chat_template"]).paths[0]


def test_repair_gives_back_the_converted_file_and_lists_what_changed(model, broken):
    before = broken.read_bytes()
    result = cli("repair", broken, mended := broken.with_name("mended.gguf"), "--from", MINI)
    assert result.status == 0, result
    assert "changed llama.rope.freq_base: 10000.0 -> 500000.0" in result.out
    assert "removed llama.rope.scaling.factor: 4.0" in result.out
    assert "added tokenizer.chat_template" in result.out
    assert "faithful to its source" in result.out
    assert broken.read_bytes() == before
    assert gguf_values(mended) == gguf_values(model)
    assert tensor_bytes(mended) == tensor_bytes(model)
    ours, theirs = (oracles.llama_logits(each, "one 123")[1] for each in (mended, model))
    assert (ours == theirs).all()


def test_the_publishers_own_keys_stay(broken):
    own = {"general.name": "Mine", "general.sampling.top_k": 3, "tokenizer.ggml.mask_token_id": 1}
    ggtools.edit(broken, set=own, in_place=True)
    result = ggtools.repair(broken, source=MINI, in_place=True)
    assert {change.name for change in result.changes} == {*WRONG, "tokenizer.chat_template"}
    assert gguf_values(broken).items() >= own.items()
    assert result.report.size == broken.stat().st_size
    again = ggtools.repair(broken, source=MINI, in_place=True)
    assert (again.changes, again.paths) == ((), ())


def test_a_split_file_is_repaired_in_its_first_part_or_copied_whole(model, broken):
    parts = ggtools.split(broken, broken.with_name("part.gguf"), "400kB").paths
    copy = ggtools.repair(parts[0], broken.with_name("copy.gguf"), source=model)
    assert len(copy.paths) == len(parts)
    assert ggtools.repair(parts[1], source=MINI, in_place=True).paths == parts[:1]
    assert ggtools.diff(model, parts[0]).equal
    assert ggtools.diff(model, copy.paths[0]).equal


def test_rope_factors_that_an_old_converter_left_out_are_added(sample, out):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"rope_type": "llama3", "original_max_position_embeddings": 64}
    change_json(sample / "config.json", rope_scaling=scaling)
    good = ggtools.convert(sample, out, "q8_0").files[0].path
    old = ggtools.edit(good, out.with_name("old.gguf"), drop_tensors=["rope_freqs.weight"]).paths[0]
    (change,) = ggtools.repair(old, source=sample, in_place=True).changes
    assert change.name == "rope_freqs.weight"
    assert tensor_bytes(old) == tensor_bytes(good)


def test_a_file_without_the_sources_spare_embedding_rows_is_repaired(sample, broken):
    name = "model.embed_tokens.weight"
    change_weights(sample, lambda all: all | {name: np.concatenate([all[name], all[name][:8]])})
    change_json(sample / "config.json", vocab_size=520)
    assert ggtools.repair(broken, source=sample, in_place=True).report.ok
    assert len(gguf_values(broken)["tokenizer.ggml.tokens"]) == 512


def test_a_fix_names_the_mix_as_llama_cpp_does():
    for name in ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_L", "Q2_K", "IQ3_XS"):
        keys = {"general.file_type": np.uint32(gguf.LlamaFileType[f"MOSTLY_{name}"])}
        assert Fixes("a").convert(Checkpoint("a", "gguf", keys, {})).endswith(name.lower())


@pytest.mark.parametrize("other", ["fine-tune", "smaller"])
def test_another_models_settings_are_never_written(sample, broken, other):
    def fine_tune(tensors):
        noise = np.random.default_rng(0).normal(0, 0.002, (512, 256))
        name = "model.layers.1.mlp.up_proj.weight"
        tensors[name] = (tensors[name] + noise).astype(tensors[name].dtype)

    if other == "fine-tune":
        change_weights(sample, fine_tune)
    else:
        change_weights(sample, lambda all: {n: t for n, t in all.items() if ".1." not in n})
        change_json(sample / "config.json", num_hidden_layers=1)
    before = {path: path.read_bytes() for path in broken.parent.iterdir()}
    for target in ("--in-place", broken.with_name("new.gguf")):
        result = cli("repair", broken, target, "--from", sample)
        assert result.status == 1
        assert "nothing was written" in result.err
    with pytest.raises(ggtools.VerificationError, match="another model's"):
        ggtools.repair(broken, source=sample, in_place=True)
    assert {path: path.read_bytes() for path in broken.parent.iterdir()} == before


def test_bad_input_is_refused(model, broken):
    assert_refused(cli("repair", broken, "--from", MINI), "--in-place")
    assert_refused(cli("repair", broken, model, "--from", MINI), "--force")
    assert_refused(cli("repair", broken, broken, "--from", MINI, "--force"), "input")
    assert_refused(cli("repair", broken, model, "--from", model, "--force"), "input")
    assert_refused(cli("repair", MINI, "--in-place", "--from", MINI), "not a GGUF file")
    ggtools.edit(broken, set={"general.type": "adapter"}, in_place=True)
    assert_refused(cli("repair", broken, "--in-place", "--from", MINI), "--adapter")


def test_the_fixes_that_verify_gives_work(model, broken, monkeypatch):
    monkeypatch.chdir(model.parent)
    assert ggtools.verify(MINI, model).fixes == ()
    (fix,) = ggtools.verify(MINI, broken).fixes
    assert f"  fix: {fix}\n" in cli("verify", MINI, broken).out
    assert cli(*shlex.split(fix)[1:]).status == 0
    assert ggtools.verify(MINI, broken).ok

    file = Broken(model)
    file.alter("blk.0.ffn_up.weight", lambda rows: rows[::-1])
    (fix,) = ggtools.verify(MINI, file.save(broken)).fixes
    assert cli(*shlex.split(fix)[1:]).status == 0
    assert gguf_values("broken-new.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert ggtools.verify(MINI, "broken-new.gguf").ok
