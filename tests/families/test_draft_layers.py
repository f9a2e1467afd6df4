"""Qwen3.5's draft (MTP) layer, and the tensors that llama.cpp's own converter fuses."""

import re
import shutil
import sys

import numpy as np
import pytest

import ggtools
from tests.support import oracles
from tests.support.files import Broken, change_json, change_weights, cli, read_gguf
from tests.support.logits import TEXT, assert_close

_JOINS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


_PEER = """
import runpy, sys
script = sys.argv.pop(1)
sys.path[:0] = [{source!r}, {source!r} + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "qwen35"
runpy.run_path(script, run_name="__main__")
"""


def their_conversion(folder, output):
    """llama.cpp's converter knows only real vocabularies, so it is told this one's splitting."""
    _, *arguments = oracles.converter_command(folder, output, "f32")
    oracles.run(
        sys.executable, "-c", _PEER.format(source=str(oracles.llama_cpp_source())), *arguments
    )
    return output


def _add_draft(tensors):
    random = np.random.default_rng(0)
    shapes = {f"mtp.{name}.weight": (256,) for name in _JOINS} | {"mtp.fc.weight": (256, 512)}
    for name, tensor in tensors.items():
        if ".layers.3." in name:
            shapes["mtp.layers.0." + name.partition(".layers.3.")[2]] = tensor.shape
    return tensors | {n: random.normal(0, 0.07, shape).astype("f4") for n, shape in shapes.items()}


@pytest.fixture
def drafting(tiny, tmp_path):
    def make(case="qwen3.5"):
        folder = shutil.copytree(tiny(case), tmp_path / "model")
        change_weights(folder, _add_draft)
        change_json(folder / "config.json", mtp_num_hidden_layers=1)
        return folder

    return make


def test_size_counts_the_draft_layer_where_the_weights_have_it(drafting, tiny, out):
    planned, plain = ggtools.size(folder := drafting()), ggtools.size(tiny("qwen3.5"))
    (file,) = ggtools.convert(folder, out, "q8_0").files
    assert planned.file_sizes["q8_0"] == file.size > plain.file_sizes["q8_0"]
    assert planned.bits_per_weight["q8_0"] == file.bits_per_weight
    assert (planned.parameters, planned.kv_bytes) == (plain.parameters, plain.kv_bytes)


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5-moe"])
def test_the_draft_layer_is_the_peers(drafting, tmp_path, out, case):
    assert ggtools.convert(folder := drafting(case), out, verify=True).notes == ()
    peer = their_conversion(folder, tmp_path / "peer.gguf")
    (our_keys, ours), (their_keys, theirs) = read_gguf(out), read_gguf(peer)
    names = {name for name in theirs if name.startswith("blk.4.")}
    assert names == {name for name in ours if name.startswith("blk.4.")}
    for name in names:
        assert np.array_equal(ours[name][0].ravel(), theirs[name][0].ravel()), name
    for key in (k for k in their_keys if k.endswith(("block_count", "nextn_predict_layers"))):
        assert our_keys[key] == their_keys[key]
    assert ggtools.verify(folder, peer).ok


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5-moe"])
@pytest.mark.parametrize("program", [oracles.program, oracles.older_program])
def test_the_file_runs_as_it_would_without_it(drafting, out, case, program):
    ggtools.convert(folder := drafting(case), out)
    ids, logits = oracles.llama_logits(out, TEXT, results=program("llama-results"))
    assert_close(logits, oracles.transformers_logits(folder, ids), 2e-3)


@pytest.mark.parametrize("method", ["quick", "best"])
def test_it_is_quantized_with_the_rest(drafting, out, tmp_path, method):
    (text := tmp_path / "text.txt").write_text(TEXT * 4, "utf-8")
    ggtools.convert(drafting(), out, "q4_k_m", calibrate=method, text=text, verify=True)
    assert "Q" in oracles.tensor_types(out)["blk.4.nextn.eh_proj.weight"]


def test_llama_cpp_drafts_with_it(drafting, out):
    ggtools.convert(drafting(), out)
    flags = ["-p", "The river", "-n", 12, "-c", 256, "-t", 1, "--temp", 0, "-st", "-v"]
    flags += ["--grammar", "root ::= [a-z ]{100}"]  # llama-cli cannot parse random bytes.
    done = oracles.run(
        oracles.older_program("llama-cli"),
        "-m",
        out,
        *flags,
        "--spec-type",
        "draft-mtp",
        "--spec-draft-p-min",
        0,
    )
    assert int(re.findall(rb"#gen tokens = +(\d+)", done.stdout + done.stderr)[-1]) > 0


def test_no_mtp_leaves_it_out(drafting, out):
    assert cli("convert", folder := drafting(), out, "--no-mtp").status == 0
    assert not any(name.startswith("blk.4.") for name in oracles.tensor_types(out))
    report = ggtools.verify(folder, out)
    assert report.ok
    assert any("leaves out the draft layer" in limit for limit in report.limits)


def test_the_tensors_decide_and_not_the_setting(drafting, out):
    folder = drafting()
    change_weights(folder, lambda tensors: tensors.__delitem__("mtp.fc.weight"))
    assert "mtp.fc.weight" in ggtools.convert(folder, out, verify=True).notes[0]
    assert read_gguf(out)[0]["qwen35.block_count"][0] == 4
    change_weights(folder, lambda tensors: {n: t for n, t in tensors.items() if "mtp" not in n})
    assert ggtools.convert(folder, out, force=True).notes == ()
    assert read_gguf(out)[0]["qwen35.block_count"][0] == 4


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("blk.4.nextn.enorm.weight", lambda values: values - 1),
        ("blk.4.nextn.shared_head_norm.weight", lambda values: values - 1),
        ("blk.4.nextn.eh_proj.weight", lambda values: np.roll(values, 256, axis=1)),
        ("blk.4.attn_k.weight", lambda values: values[::-1]),
        ("blk.4.ffn_up.weight", lambda values: values[1:]),
    ],
)
def test_a_broken_draft_layer_fails(drafting, tmp_path, out, name, damage):
    ggtools.convert(folder := drafting(), out)
    (file := Broken(out)).alter(name, damage)
    for source in (folder, out):
        report = ggtools.verify(source, file.save(tmp_path / "broken.gguf"))
        assert name in report.faults[0]
        assert report.first_bad_layer == 4


def test_the_peers_file_exports_with_its_draft_layer(drafting, tmp_path):
    peer = their_conversion(folder := drafting(), tmp_path / "peer.gguf")
    assert "blk.0.attn_qkv_gate.weight" in oracles.tensor_types(peer)
    ggtools.export(peer, tmp_path / "back")
    before, after = (ggtools.open(each).tensors for each in (folder, tmp_path / "back"))
    assert "mtp.fc.weight" in after
    assert len(after) == len(before)
    for name, tensor in before.items():
        restored = after[name.replace("language_model.", "")]
        assert np.allclose(restored.array(), tensor.array(), atol=1e-6), name


def test_an_importance_matrix_fits_a_model_that_is_fused_or_not(drafting, tmp_path):
    peer = their_conversion(folder := drafting(), tmp_path / "peer.gguf")
    (text := tmp_path / "text.txt").write_text(TEXT * 8, "utf-8")
    theirs = tmp_path / "theirs.gguf"
    oracles.run(
        "llama-imatrix", "-m", peer, "-f", text, "-c", 64, "--chunks", 1, "-t", 1, "-o", theirs
    )
    ggtools.calibrate(folder, ours := tmp_path / "ours.gguf", text=text, tokens=64)
    for source, imatrix in ((folder, theirs), (peer, ours)):
        notes = ggtools.convert(
            source, tmp_path / "x.gguf", "q4_k", imatrix=imatrix, force=True
        ).notes
        assert "no entry for blk.4." in notes[0]
        assert "blk.0." not in notes[0]
