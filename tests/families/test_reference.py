"""Known right answers: the reference model, stored logits, and real models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import ggtools
from ggtools.checks.tokens import HARD_TEXTS
from tests.support import oracles
from tests.support.files import cli, read_gguf
from tests.support.logits import TEXT, our_logits
from tests.support.places import ROOT, SAMPLES
from tests.support.tokenizers_ import source_ids

TINY, MINI = SAMPLES / "tiny-llama", SAMPLES / "mini-llama"
STORED = ROOT / "tests" / "data" / "mini-llama-logits.safetensors"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_tiny_llama_gives_the_known_values(form, out):
    assert cli("convert", TINY, out, "--no-tokenizer", "--verify").status == 0
    result = cli(
        "generate",
        TINY if form == "folder" else out,
        "3,17,5,9",
        "--ids",
        "--max-tokens",
        10,
        "--top",
        3,
        "--json",
    ).json
    chosen = [step["chosen"] for step in result["steps"]]
    assert result["ids"] == [6, 6, 13, 10, 13, 13, 3, 8, 8, 8]
    assert [c["logit"] for c in chosen] == pytest.approx(
        [2.305, 1.846, 2.023, 1.536, 1.563, 1.851, 1.950, 2.658, 2.307, 2.271], abs=6e-4
    )
    assert [c["probability"] for c in chosen] == pytest.approx(
        [0.246, 0.158, 0.197, 0.116, 0.139, 0.162, 0.170, 0.344, 0.281, 0.257], abs=6e-4
    )
    assert {c["id"]: c["logit"] for c in result["steps"][0]["top"]} == pytest.approx(
        {6: 2.305, 21: 1.685, 5: 1.354}, abs=6e-4
    )
    tensors = read_gguf(out)[1]
    assert tensors["blk.0.attn_q.weight"][0][:4, 0] == pytest.approx(
        [-0.20603569, 0.24525064, 0.09536644, -0.20954831]
    )
    assert tensors["blk.0.attn_k.weight"][0][:4, 0] == pytest.approx(
        [-0.13785629, 0.26501325, 0.12415041, -0.10865065]
    )


def test_both_forward_passes_match_stored_logits(out):
    stored = load_file(STORED)
    ggtools.convert(MINI, out, "f32")
    np.testing.assert_allclose(
        our_logits(MINI, stored["ids"].tolist())[::4], stored["transformers"], atol=1e-4
    )
    np.testing.assert_allclose(
        our_logits(out, stored["ids"].tolist())[::4], stored["llama.cpp"], atol=1e-4
    )


def oracle_logits(path):
    ggtools.convert(MINI, path, "f32")
    ids, logits = oracles.llama_logits(path, TEXT)
    return {
        "ids": np.array(ids),
        "llama.cpp": logits[::4].copy(),
        "transformers": oracles.transformers_logits(MINI, ids)[::4].copy(),
    }


def test_the_stored_logits_are_the_oracles(out):
    for name, values in oracle_logits(out).items():
        np.testing.assert_allclose(load_file(STORED)[name], values, atol=1e-4)


def test_sizes_of_the_reference_configurations():
    large, small, dense = (
        cli("size", SAMPLES / "configs" / f"{n}.json", "--json").json
        for n in ("llama-3-8b", "llama-3.2-1b", "dense-25b")
    )
    assert (large["parameters"], large["shares"]["embeddings"]) == (8_030_261_248, 2 * 525_336_576)
    assert (small["parameters"], small["kv_bytes_per_token"], small["kv_bytes"]["131072"]) == (
        1_235_814_400,
        32_768,
        4 << 30,
    )
    assert (dense["parameters"], dense["kv_bytes_per_token"]) == (25_276_462_080, 212_992)
    shares = {
        name: round(100 * count / dense["parameters"], 1) for name, count in dense["shares"].items()
    }
    assert shares == {"feed_forward": 80.9, "attention": 12.9, "embeddings": 6.2, "other": 0.0}
    assert round(dense["file_sizes"]["bf16"] / 1e9, 2) == 50.55
    assert round(dense["file_sizes"]["q4_k_m"] / 1e9) == 15


def test_smollm2_matches_its_tokenizer_and_transformers(out):
    folder = oracles.hub_model(SMOL)
    assert cli("convert", SMOL, out, "--quant", "F32", "--verify").status == 0
    text = "\n".join(HARD_TEXTS) + "<|im_end|>"
    assert oracles.llama_ids(out, text) == source_ids(folder, text)
    ids, logits = oracles.llama_logits(out, TEXT)
    model = oracles.load_in_transformers(folder)
    expected = oracles.transformers_logits(model, ids)
    for got in (logits, our_logits(folder, ids), our_logits(out, ids)):
        assert abs(got - expected).max() < 1e-3

    result = ggtools.generate(out, "What is the capital of France?", chat=True, max_tokens=12)
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of France?"}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    greedy = model.generate(**prompt, do_sample=False, max_new_tokens=12)[0].tolist()
    assert list(result.prompt_ids + result.ids) == greedy
    assert result.text == tokenizer.decode(result.ids, skip_special_tokens=True)
    assert "Paris" in result.text


def test_gpt2_as_the_hub_serves_it(out):
    folder = oracles.hub_model(GPT2)
    assert "h.0.attn.bias" in ggtools.open(folder).tensors
    assert ggtools.convert(folder, out, "q4_k", verify=True).files[0].report.kl < 0.1
    assert " Friday" in oracles.llama_text(out, "Monday, Tuesday, Wednesday, Thursday,", 3)
    assert json.loads(ggtools.read_key(out, "ggtools.source"))["model_type"] == "gpt2"


if __name__ == "__main__":  # Stores the logits again, after a change to the sample.
    import tempfile
    from pathlib import Path

    from safetensors.numpy import save_file

    with tempfile.TemporaryDirectory() as scratch:
        save_file(oracle_logits(Path(scratch, "mini.gguf")), STORED)
