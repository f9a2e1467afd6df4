"""LoRA GGUF files, run in llama.cpp beside their base and judged by PEFT's forward pass."""

import subprocess
import sys

import numpy as np
import pytest

import ggtools
from tests.embedders.support import add_modules
from tests.source.test_lora import train
from tests.source.test_trained import save_adapter
from tests.support import oracles
from tests.support.files import Broken, assert_refused, cli, read_gguf
from tests.support.logits import TEXT, assert_close
from tests.support.places import MINI

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_ALL = {"target_modules": "all-linear"}
_QK = {"target_modules": ["q_proj", "k_proj"]}
_EXPERTS = _QK | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {
    **{case: (case, _ALL) for case in ("llama", "granite", "smollm3", "ministral3", "phi3")},
    **{case: (case, _ALL) for case in ("lfm2", "lfm3", "glm4", "cohere2", "exaone4", "gpt-neox")},
    **{case: (case, _EXPERTS) for case in ("lfm2-moe", "glm4-moe", "granite-moe", "minimax-m2")},
    "qwen3-next": ("qwen3-next", _ALL),
    "granite-hybrid": ("granite-hybrid", {"target_modules": ["in_proj", "input_linear", "q_proj"]}),
    "falcon-h1": ("falcon-h1", {"target_modules": ["in_proj", "k_proj", "gate_proj", "o_proj"]}),
    "muse-glimmer": ("muse-glimmer", {"target_modules": ["q_proj", "gate_proj"]}),
    "nemotron-h-moe": (
        "nemotron-h-moe",
        {
            "target_modules": ["in_proj"],
            "target_parameters": ["experts.up_proj", "experts.down_proj"],
        },
    ),
    "deepseek-v3": ("deepseek-v3", _EXPERTS | {"target_modules": ["o_proj"]}),
    "qwen3.5": ("qwen3.5", _ALL),
    "gpt2": ("gpt2", _ALL | {"fan_in_fan_out": True}),
    "qwen3-moe": ("qwen3-moe", _ALL),
    "mixtral": ("mixtral", _ALL),
    "qwen3.5-moe": ("qwen3.5-moe", _EXPERTS | _ALL),
    "gpt-oss": ("gpt-oss", _EXPERTS),
    "gemma4-moe": ("gemma4-moe", _ALL | {"target_parameters": ["experts.gate_up_proj"]}),
    "rsLoRA": ("llama", _QK | {"use_rslora": True}),
    "patterns": ("llama", _QK | {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"q_proj": 3}}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
}


@pytest.fixture
def logits_with(monkeypatch):
    def logits(base, adapter):
        run = oracles.run
        with monkeypatch.context() as patch:
            patch.setattr(oracles, "run", lambda *command: run(*command, "--lora", adapter))
            return oracles.llama_logits(base, TEXT)

    return logits


def their_adapter(base, adapter, output, *options):
    script = oracles.llama_cpp_source() / "convert_lora_to_gguf.py"
    command = [sys.executable, script, adapter, "--base", base, "--outfile", output, *options]
    done = subprocess.run(command, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return output


@pytest.mark.parametrize("kind", ADAPTERS)
def test_llama_cpp_gives_pefts_logits(tiny, tmp_path, out, logits_with, kind):
    case, settings = ADAPTERS[kind]
    trained = train(tiny(case), adapter := tmp_path / "adapter", settings)
    ggtools.convert(tiny(case), base := tmp_path / "base.gguf")
    assert ggtools.convert(adapter, out, adapter=True, verify=True).files[0].report.ok
    ids, logits = logits_with(base, out)
    limit = 2e-2 if case.startswith("g") else 1e-3
    assert_close(logits, oracles.transformers_logits(trained, ids), limit)

    merged = tmp_path / "merged.gguf"
    ggtools.convert(tiny(case), merged, lora=out, verify=True)
    assert_close(oracles.llama_logits(merged, TEXT)[1], logits, limit)


@pytest.mark.parametrize(
    ("case", "module"),
    [
        ("deepseek-v3", "q_b_proj"),
        ("deepseek-v3", "kv_b_proj"),
        ("deepseek-v3", "lm_head"),
        ("glm4-moe-lite", "q_proj"),
        ("nemotron-h-moe", "fc1_latent_proj"),
    ],
)
def test_what_llama_cpp_would_not_adapt_can_only_be_merged(tiny, tmp_path, out, case, module):
    trained = train(tiny(case), adapter := tmp_path / "adapter", {"target_modules": [module]})
    assert_refused(cli("convert", adapter, out, "--adapter"), "applies no adapter")
    ggtools.convert(adapter, out, verify=True)
    ids, logits = oracles.llama_logits(out, TEXT)
    assert_close(logits, oracles.transformers_logits(trained, ids), 1e-3)


def test_the_peers_file_passes_unless_it_scales_rslora_wrongly(tiny, tmp_path, out):
    train(tiny("llama"), plain := tmp_path / "plain", _ALL)
    theirs = their_adapter(tiny("llama"), plain, tmp_path / "plain.gguf")
    assert cli("verify", tiny("llama"), theirs, "--lora", plain).status == 0
    ggtools.convert(plain, out, adapter=True)
    ours = read_gguf(out)[1]
    assert ours.keys() == read_gguf(theirs)[1].keys()
    assert all(np.array_equal(ours[n][0], data) for n, (data, _) in read_gguf(theirs)[1].items())

    train(tiny("llama"), stabilized := tmp_path / "rs", _ALL | {"use_rslora": True})
    theirs = their_adapter(tiny("llama"), stabilized, tmp_path / "rs.gguf")
    result = cli("verify", stabilized, theirs)
    assert result.status == 1
    assert "0.500 times the adapter's update" in result.out


@pytest.mark.parametrize("quant", ["f16", "bf16", "q8_0"])
def test_narrow_types_load_and_pass(tiny, tmp_path, out, logits_with, quant):
    trained = train(tiny("llama"), adapter := tmp_path / "adapter", _QK)
    ggtools.convert(tiny("llama"), base := tmp_path / "base.gguf")
    assert cli("convert", adapter, out, "--adapter", "--quant", quant, "--verify").status == 0
    assert oracles.tensor_types(out)["blk.0.attn_q.weight.lora_a"] == quant.upper()
    ids, logits = logits_with(base, out)
    assert_close(logits, oracles.transformers_logits(trained, ids), 0.2)


_A = "blk.0.attn_q.weight.lora_a"
_B = "blk.0.attn_q.weight.lora_b"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.alter(_B, lambda rows: rows[::-1]), "off by"),
        (lambda file: file.alter(_B, lambda rows: rows[:-1]), "do not fit"),
        (lambda file: file.set("adapter.lora.alpha", lambda alpha: alpha * 1.01), "1.010 times"),
        (lambda file: file.set("general.architecture", "qwen2"), "general.architecture"),
        (lambda file: file.tensors.pop(_A), "incomplete"),
        (lambda file: file.tensors.clear(), "0.000 times"),
        (
            lambda file: file.tensors.update(
                {name.replace("blk.0", "blk.1"): file.tensors[name] for name in (_A, _B)}
            ),
            "blk.1.attn_q.weight differs",
        ),
    ],
)
def test_a_broken_file_fails(tmp_path, out, damage, words):
    ggtools.convert(adapter := save_adapter(tmp_path / "adapter"), out, adapter=True)
    damage(file := Broken(out))
    report = ggtools.verify(adapter, file.save(tmp_path / "broken.gguf"))
    assert words in report.faults[0]


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("llama", _QK | {"use_dora": True}, "DoRA"),
        ("llama", _QK | {"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ("llama", _QK | {"trainable_token_indices": [70]}, "embed_tokens"),
        ("llama-biases-head-dim", _QK | {"bias": "lora_only"}, "bias"),
        ("llama-tied-mqa", {"target_modules": ["lm_head"]}, "ties them"),
        ("llama-tied-mqa", {"target_modules": ["embed_tokens"]}, "ties them"),
        ("gemma4", {"target_modules": ["per_layer_model_projection"]}, "per_layer_model_proj"),
        ("gemma4-moe", _EXPERTS, "ffn_down_exps"),
        ("gemma3-wrapped", _QK, "vision"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tiny, tmp_path, out, case, settings, words):
    train(tiny(case), adapter := tmp_path / "adapter", settings)
    assert_refused(cli("convert", adapter, out, "--adapter"), words, "Leave out --adapter")
    assert not list(out.parent.iterdir())


def test_options_and_sources_that_make_no_adapter_are_refused(tiny, tmp_path, out):
    train(tiny("llama"), untrained := tmp_path / "untrained", _QK, step=0)
    assert_refused(cli("convert", untrained, out, "--adapter"), "changes nothing")
    adapter = save_adapter(tmp_path / "adapter")
    assert_refused(cli("convert", MINI, out, "--adapter"), "whole model")
    assert_refused(cli("convert", adapter, out, "--adapter", "--quant", "q4_k"), "q8_0")
    assert_refused(cli("convert", adapter, out, "--adapter", "--size", "1MB"), "--size")
    assert_refused(cli("convert", adapter, out, "--base", MINI, "--lora", adapter), "--base")
    ggtools.convert(adapter, out, adapter=True)
    assert_refused(cli("verify", MINI, out), "--lora ADAPTER")
    assert_refused(cli("convert", out, tmp_path / "x.gguf", "--quant", "q8_0"), "adapter")
    assert_refused(cli("convert", tiny("qwen2"), tmp_path / "x.gguf", "--lora", out), "qwen2")


def test_an_adapter_file_merges_into_a_multimodal_model(tiny, tmp_path, out):
    train(tiny("qwen3.5-wrapped"), adapter := tmp_path / "adapter", _QK)
    ggtools.convert(adapter, file := tmp_path / "lora.gguf", adapter=True)
    ggtools.convert(tiny("qwen3.5-wrapped"), out, lora=file)
    assert ggtools.verify(adapter, out).ok


def test_an_embedders_adapter_is_only_merged(sample, tmp_path, out):
    add_modules(sample, "mean_tokens")
    adapter = save_adapter(tmp_path / "adapter", sample)
    assert_refused(cli("convert", adapter, out, "--adapter"), "only for language models")


def test_base_names_another_base(tmp_path, out):
    adapter = save_adapter(tmp_path / "adapter", "/no/such/folder")
    assert cli("convert", adapter, out, "--base", MINI).status == 0
    assert cli("verify", adapter, out, "--base", MINI).status == 0
    assert cli("verify", MINI, out).status == 1


def test_lora_takes_an_adapter_file_for_a_gguf_base(tmp_path, out):
    adapter = save_adapter(tmp_path / "adapter")
    ggtools.convert(adapter, file := tmp_path / "lora.gguf", adapter=True)
    ggtools.convert(MINI, base := tmp_path / "base.gguf")
    ggtools.convert(base, out, "q8_0", lora=file)
    assert ggtools.verify(adapter, out).ok
    assert ggtools.verify(MINI, out, lora=file).ok
    assert not ggtools.verify(MINI, base, lora=file).ok
    assert ggtools.verify(MINI, file, lora=file).ok
    texts = [
        cli("generate", *each, "The", "--json").json["text"]
        for each in ([adapter], [base, "--lora", file])
    ]
    assert texts[0] == texts[1]
    assert_refused(cli("convert", out, tmp_path / "x.gguf", "--lora", file), "already quantized")
    assert_refused(cli("convert", base, file, "--lora", file, "--force"), "input")
