"""`size`, judged by what llama.cpp logs as it loads our files."""

import json
import os
import re
import shlex
import shutil
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest

import ggtools
from ggtools.conversion import choose
from ggtools.conversion.job import Job
from ggtools.ops.size import _open
from ggtools.quant.mixes import MIXES
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli
from tests.support.places import MINI, SAMPLES

MIB = 1 << 20
EIGHT_B = SAMPLES / "configs" / "llama-3-8b.json"
NARROW = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 2048, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
# Each is widest in another place, or keeps another kind of memory.
SETTINGS = {
    "llama": HEADS | {"vocab_size": 32000},
    "mixtral": HEADS | {"num_local_experts": 4, "intermediate_size": 2048},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 700},
    "gemma4_text": {
        "num_hidden_layers": 12,
        "num_kv_shared_layers": 6,
        "vocab_size_per_layer_input": 2048,
    },
    "qwen3_5_text": {"num_hidden_layers": 4},
    "lfm2": HEADS | {"num_hidden_layers": 8, "full_attn_idxs": [2]},
    "granitemoehybrid": HEADS | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 16},
    "deepseek_v3": {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "n_routed_experts": 16,
        "moe_intermediate_size": 256,
        "first_k_dense_replace": 1,
    },
}


def blank_file(path, settings):
    """A file whose weights are all zero. Buffers show only at widths that tiny models lack."""
    shutil.copy(MINI / "tokenizer.json", path.parent)
    change_json(path.with_name("config.json"), **settings, bos_token_id=1, eos_token_id=2)
    model, *_ = _open(path.parent, None)
    mix = MIXES["q4_0"]
    (output,) = Job(model, Path(), mix, *choose.choose_types(model, mix, choose.Choices())).outputs
    path.write_bytes(output.header)
    os.truncate(path, output.size)
    return path


def log_of_loading(model, context, cache):
    """The program loses the end of its log as it exits, so it is kept waiting for input."""
    flags = f"-c {context} -ctk {cache} -ctv {cache} -t 1 -fit off --no-warmup --no-repack -v"
    waiting = "-no-cnv", "-p", "a", "--interactive-first", "--simple-io"
    command = [oracles.program("llama-completion"), "-m", model, *waiting, *flags.split()]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **streams, encoding="utf-8", errors="replace") as process:
        log = "".join(takewhile(lambda line: "reserve took" not in line, process.stderr))
        process.kill()
    return log


def logged(model, context, cache="f16"):
    """MiB, by llama.cpp's word for the buffer."""
    log = log_of_loading(model, context, cache)
    sizes = re.findall(r"(KV|RS|compute|output) buffer size = +([\d.]+) MiB", log)
    return {kind: sum(float(n) for k, n in sizes if k == kind) for kind, _ in sizes}


@pytest.mark.parametrize(("context", "cache"), [(1000, "q8_0"), (9000, "f16")])
@pytest.mark.parametrize("family", SETTINGS)
def test_memory_is_what_llama_cpp_allocates(out, family, context, cache):
    blank_file(out, {"model_type": family} | NARROW | SETTINGS[family])
    theirs = logged(out, context, cache)
    ours = ggtools.size(out, context, fit="8GB", cache=cache)
    assert ours.kv_bytes[context] / MIB == pytest.approx(theirs["KV"], abs=0.011)
    assert ours.state_bytes / MIB == pytest.approx(theirs.get("RS", 0), abs=0.011)
    buffers = theirs["compute"] + theirs["output"]
    assert buffers <= ours.fit.buffer_bytes / MIB
    assert ours.fit.buffer_bytes / MIB < 2 * buffers or cache != "f16"  # Then CUDA needs more.
    beside = ours.kv_bytes[context] + ours.state_bytes + ours.fit.buffer_bytes
    assert ours.fit.candidates["as stored"].total == out.stat().st_size + beside


def test_a_cache_type_that_llama_cpp_refuses_is_refused(out):
    blank_file(out, {"model_type": "llama", "head_dim": 48} | NARROW | HEADS)
    assert "KV" in logged(out, 512)
    assert "KV" not in logged(out, 512, "q8_0")
    assert_refused(cli("size", out, "--cache", "q8_0"), "heads of 48")


def test_one_file_has_one_figure_for_bits_per_weight(out):
    written = ggtools.convert(MINI, out, "q4_k_m").files[0].bits_per_weight
    assert ggtools.size(MINI).bits_per_weight["q4_k_m"] == written
    assert ggtools.size(out).stored.bits_per_weight == ggtools.dump(out).bits_per_weight == written
    assert f"({written:.2f} BPW)" in log_of_loading(out, 256, "f16")
    assert ggtools.verify(MINI, out).bits_per_weight == written
    assert re.search(rf"q4_k_m .* {written:.2f} bits", cli("size", MINI).out)


def test_the_best_is_the_most_faithful_that_fits_to_the_byte():
    total = ggtools.size(EIGHT_B, "8k", fit="8GB").fit.candidates["q5_k_m"].total
    assert ggtools.size(EIGHT_B, "8k", fit=total).fit.best == "q5_k_m"
    assert ggtools.size(EIGHT_B, "8k", fit=total - 1).fit.best == "q5_k_s"
    assert ggtools.size(EIGHT_B, "8k", fit=total, cache="Q8_0").fit.best == "q5_k_l"
    assert "at 8,192 tokens: q8_0\nto make it" in repr(ggtools.size(EIGHT_B, fit="80GB"))


def test_the_longest_context_is_the_last_that_fits():
    def candidate(context):
        return ggtools.size(EIGHT_B, context, fit="6GB").fit.candidates["q4_k_m"]

    longest = candidate(1).longest_context
    assert candidate(longest).fits and not candidate(longest + 1).fits


def test_the_printed_command_makes_a_file_that_fits(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = sample.rename(tmp_path / "my model")
    for mix in ("q6_k", "q3_k_m"):  # The second time, from the first's file.
        limit = ggtools.size(source, fit="1GB").fit.candidates[mix].total
        printed = cli("size", source, "--fit", limit).out
        _, *arguments = shlex.split(re.search("to make it: (.*)", printed)[1])
        source = cli(*arguments, "--json").json["files"][0]["path"]
        fit = ggtools.size(source, fit=limit).fit
        assert (fit.best, fit.command) == ("as stored", None)
    assert "--requantize" in arguments


def test_nothing_may_fit():
    result = cli("size", EIGHT_B, "--fit", "4GB", "--context", "32k")
    assert (result.status, "to make it" in result.out) == (0, False)
    assert "nothing fits" in result.out
    assert "a shorter --context, or --cache q8_0," in result.err
    assert "shorter" not in cli("size", EIGHT_B, "--fit", "1GB").err


def test_a_context_past_the_models_own_gets_a_warning():
    assert "1,024 tokens is past the 512" in cli("size", MINI, "--context", "1K").err
    assert not ggtools.size(MINI, 512).warnings


def test_a_projector_takes_room(model):
    before = ggtools.size(model, fit="1GB").fit
    eyes = model.with_name(f"mmproj-{model.name}")
    ggtools.save(eyes, {"w": [1.0] * 999}, {"general.architecture": "clip"})
    assert before.room - ggtools.size(model, fit="1GB").fit.room == eyes.stat().st_size


def test_experts_released_in_mxfp4_are_counted_so(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "gpt_oss", "num_hidden_layers": 24}))
    change_json(config, num_local_experts=32)
    assert ggtools.size(config).file_sizes["q8_0"] > 22e9
    change_json(config, quantization_config={"quant_method": "mxfp4"})
    assert ggtools.size(config).file_sizes["q8_0"] == pytest.approx(12.1e9, rel=0.01)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--context", "0"),
        ("--context", "1.5"),
        ("--context", "16kB"),
        ("--fit", "big"),
        ("--cache", "q4_k"),
    ],
)
def test_bad_options_are_refused(option, value):
    assert_refused(cli("size", MINI, option, value), value)
