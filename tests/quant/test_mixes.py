"""Mixes and convert's options, judged by llama-quantize."""

import re
import struct

import numpy as np
import pytest

import ggtools
from ggtools.files import LocalFile
from ggtools.formats import imatrix
from ggtools.quant.mixes import MIXES
from tests.support import oracles
from tests.support.families import save_model
from tests.support.files import assert_refused, cli, gguf_values, read_gguf
from tests.support.logits import assert_runs_as_in_llama_cpp
from tests.support.places import MINI, ROOT

QUANTIZED = [name for name in MIXES if not name.startswith(("f", "bf"))]
WIDE_ENDS = {
    "q6_k_l": "q6_k",
    "q5_k_l": "q5_k_m",
    "q4_k_l": "q4_k_m",
    "q3_k_xl": "q3_k_l",
    "q2_k_l": "q2_k",
}
NEED_IMATRIX = [name for name in MIXES if re.match("iq[12]|iq3_x|q2_k_s", name)]
"""In llama-quantize."""
_SLIM = {"intermediate_size": 256, "num_hidden_layers": 16}
SHAPES = {
    "dense": ("llama", _SLIM),
    "tied": ("llama", _SLIM | {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "8 experts": ("mixtral", _SLIM | {"num_hidden_layers": 8}),
    "4 experts": (
        "mixtral",
        _SLIM | {"num_hidden_layers": 8, "num_local_experts": 4, "num_key_value_heads": 4},
    ),
    "fused, narrow": ("gpt2", {"num_hidden_layers": 8, "hidden_size": 96, "n_inner": 256}),
    "80 layers": (
        "llama",
        {
            "num_hidden_layers": 80,
            "hidden_size": 32,
            "intermediate_size": 256,
            "num_attention_heads": 4,
        },
    ),
}


def their_imatrix(model, path, *flags):
    text = ROOT / "ggtools/calibration/text.txt"
    oracles.run(
        "llama-imatrix",
        "-m",
        model,
        "-f",
        text,
        "-c",
        128,
        "--chunks",
        2,
        "-t",
        1,
        "--no-ppl",
        "-o",
        path,
        *flags,
    )
    return path


def their_command(source, output, mix, *flags):
    if mix in WIDE_ENDS:
        flags = (*flags, "--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0")
    return "llama-quantize", *flags, source, output, WIDE_ENDS.get(mix, mix), 1


def their_types(source, mix, *flags):
    """From llama-quantize's own plan, which takes no time to make."""
    command = their_command(source, source.with_name("unused.gguf"), mix, "--dry-run", *flags)
    log = oracles.run(*command).stderr.decode()
    rows = re.findall(
        r"\] (\S+) +- \[.*?type = +(\w+), size = .*?(?:\((\w+)\))?$", log, re.MULTILINE
    )
    return {name: (new or old).upper() for name, old, new in rows}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_mix_gives_llama_quantizes_types(tmp_path, out, shape):
    folder = save_model(tmp_path / "model", SHAPES[shape][0], **SHAPES[shape][1])
    ggtools.convert(folder, out, "f32")
    for importance in (None, their_imatrix(out, tmp_path / "imatrix.gguf")):
        plans = ggtools.convert(
            folder, "{quant}", QUANTIZED, imatrix=importance, dry_run=True
        ).files
        for plan in (each for each in plans if importance or each.quant not in NEED_IMATRIX):
            expected = their_types(out, plan.quant, *["--imatrix", importance] * bool(importance))
            assert {tensor.name: tensor.type for tensor in plan.tensors} == expected, plan.quant


@pytest.mark.parametrize("mix", MIXES)
def test_llama_cpp_runs_every_mix_and_we_pass_its_own(out, mix):
    planned = cli("convert", MINI, out, "--quant", mix.upper(), "--dry-run", "--json").json[
        "files"
    ][0]
    assert not list(out.parent.iterdir())
    ggtools.convert(MINI, out, mix, verify=True)
    assert out.stat().st_size == planned["size"]
    assert oracles.tensor_types(out) == {t["name"]: t["type"] for t in planned["tensors"]}
    assert_runs_as_in_llama_cpp(out, "llama")

    lossless, theirs = out.with_name("lossless.gguf"), out.with_name("theirs.gguf")
    ggtools.convert(MINI, lossless)
    flags = []
    if mix in NEED_IMATRIX:
        flags = ["--imatrix", their_imatrix(lossless, out.with_name("imatrix.gguf"))]
    oracles.run(*their_command(lossless, theirs, mix, *flags))
    assert gguf_values(theirs)["general.file_type"] == gguf_values(out)["general.file_type"]
    (plain,) = ggtools.convert(MINI, out, mix, calibrate="none", dry_run=True).files
    assert flags or theirs.stat().st_size == plain.size  # Importance adds keys.
    assert ggtools.verify(MINI, theirs).ok


def test_bytes_do_not_depend_on_threads_ladders_or_the_sources_form(out, monkeypatch):
    single = [
        ggtools.convert(MINI, out.with_name(f"one-{q}.gguf"), q, threads=1).files[0].path
        for q in ("q4_k_m", "q6_k", "q8_0")
    ]
    ggtools.convert(MINI, out, split_size="1MB")
    first = out.with_name("model-00001-of-00003.gguf")
    counts, read = [], LocalFile.read
    monkeypatch.setattr(
        LocalFile, "read", lambda self, at, count: counts.append(count) or read(self, at, count)
    )
    for source in (MINI, first):
        counts.clear()
        ladder = ggtools.convert(
            source, out.with_name("{quant}.gguf"), "q4_k,q6_k,q8_0", threads=5, force=True
        )
        assert sum(counts) < 1.15 * (MINI / "model.safetensors").stat().st_size  # Read once.
        assert [file.path.read_bytes() for file in ladder.files] == [
            path.read_bytes() for path in single
        ]
    assert_refused(cli("convert", MINI, out, "--quant", "q4_k,q6_k"), "{quant}")


def test_a_quantized_source_needs_requantize(out):
    ggtools.convert(MINI, out, "q8_0")
    again = out.with_name("again.gguf")
    assert_refused(cli("convert", out, again, "--quant", "q4_k"), "--requantize")
    assert cli("convert", out, again, "--quant", "q4_k", "--requantize", "--verify").status == 0
    assert "quantized twice" in ggtools.verify(MINI, again).faults[0]
    ggtools.convert(out, again, force=True)
    assert again.read_bytes() == out.read_bytes()


def test_tensor_types_by_pattern(out):
    rules = ["blk\\.0\\.ffn=q2_k", "ffn_down=Q8_0", "*attn_v*=f16"]
    assert (
        cli(
            "convert", MINI, out, "--quant", "q4_k_s", *(f"--tensor-type={rule}" for rule in rules)
        ).status
        == 0
    )
    types = oracles.tensor_types(out)
    assert [
        types[f"blk.{n}.weight"]
        for n in ("0.ffn_down", "0.ffn_norm", "1.ffn_down", "1.attn_v", "1.ffn_up")
    ] == ["Q2_K", "F32", "Q8_0", "F16", "Q4_K"]
    for rule, words in (
        ("nothing=q8_0", "no tensor"),
        ("norm=q8_0", "stay F32"),
        ("ffn=q9", "'q9'"),
        ("ffn", "'='"),
    ):
        assert_refused(cli("convert", MINI, out, "--force", "--tensor-type", rule), words)


@pytest.mark.parametrize("flags", [(), ("--output-format", "dat")])
def test_llama_imatrixs_output_weights_each_expert_by_its_own_inputs(tiny, out, flags):
    ggtools.convert(tiny("mixtral"), out, "f32")
    path = their_imatrix(out, out.with_name("importance"), *flags)
    name = "blk.1.ffn_down_exps.weight"
    importance = imatrix.read(LocalFile.at(path))[name].means().reshape(8, 256)
    ours, theirs = out.with_name("ours.gguf"), out.with_name("theirs.gguf")
    ggtools.convert(out, ours, "q3_k_s", imatrix=path, verify=True)
    oracles.run("llama-quantize", "--imatrix", path, out, theirs, "q3_k_s", 1)
    errors = [
        np.square(ggtools.read(ggtools.open(f), name) - read_gguf(out)[1][name][0]).sum(axis=1)
        for f in (ours, theirs)
    ]
    assert np.vdot(errors[0], importance) < 1.01 * np.vdot(errors[1], importance)
    importance /= importance.mean(axis=1, keepdims=True)
    assert np.vdot(errors[0], importance) < 0.98 * np.vdot(
        errors[0], np.roll(importance, 1, axis=0)
    )


def test_a_wrong_imatrix_is_refused(out):
    def legacy(name, values):
        path = out.with_name("importance.dat")
        path.write_bytes(
            struct.pack(
                f"<ii{len(name)}sii{len(values)}f", 1, len(name), name, 1, len(values), *values
            )
        )
        return path

    for name, values, words in (
        (b"blk.0.attn_q.weight", [1] * 100, "100 values"),
        (b"other", [1] * 256, "none of this one's"),
        (b"blk.0.attn_q.weight", [np.nan] * 256, "not finite"),
    ):
        assert_refused(
            cli("convert", MINI, out, "--quant", "q4_k", "--imatrix", legacy(name, values)), words
        )
    assert_refused(
        cli("convert", MINI, out, "--quant", "q4_k", "--imatrix", MINI / "config.json"),
        "not an importance matrix",
    )
