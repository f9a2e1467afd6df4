"""`export`, judged by transformers."""

import json

import numpy as np

import ggtools
from tests.support import oracles
from tests.support.files import (
    Broken,
    assert_refused,
    change_json,
    cli,
    gguf_values,
)
from tests.support.logits import TEXT

UP = "blk.1.ffn_up.weight"


def test_export_of_a_quantized_file_and_its_refusals(model, tmp_path):
    assert cli("export", model, back := tmp_path / "back", "--dtype", "F32").status == 0
    # Under quantized weights llama.cpp rounds activations too, so it runs its own decoding.
    oracles.run("llama-quantize", "--allow-requantize", model, wide := tmp_path / "f32.gguf", "f32")
    ids, logits = oracles.llama_logits(wide, TEXT)
    np.testing.assert_allclose(oracles.transformers_logits(back, ids), logits, atol=1e-3)
    assert (back / "chat_template.jinja").read_text("utf-8") == gguf_values(model)[
        "tokenizer.chat_template"
    ]
    assert_refused(cli("export", model, back), "--force")
    file = Broken(model)
    file.alter(UP, lambda rows: rows.fill(255))
    assert_refused(cli("export", file.save(model), tmp_path / "never"), "NaN")
    assert not (tmp_path / "never").exists()


def test_export_restores_the_sampling_settings(sample, out):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}
    settings |= {"repetition_penalty": 1.1, "suppress_tokens": [7, 9]}
    change_json(sample / "generation_config.json", **settings)
    ggtools.convert(sample, out)
    ggtools.export(out, back := out.parent / "back")
    loaded = oracles.load_in_transformers(back).generation_config
    assert {key: getattr(loaded, key) for key in settings} == settings


def test_export_restores_what_gguf_keys_cannot_hold(tiny, out):
    for case, key in (("mistral", "sliding_window"), ("llama-dynamic", "rope_parameters")):
        ggtools.convert(tiny(case), out, force=True)
        ggtools.export(out, back := out.parent / case)
        original, restored = (
            json.loads((folder / "config.json").read_text("utf-8")) for folder in (tiny(case), back)
        )
        for each in (key, "model_type", "max_position_embeddings"):
            assert restored[each] == original[each]


def test_version_1_of_our_own_key_is_read_and_a_later_one_is_refused(model, tmp_path):
    stored = (
        '{"version":%d,"model_type":"mistral","config":{"sliding_window":64},'
        '"tokenizer":{"lstrip":[2],"normalizers":[{"type":"NFC"}],"ignore_merges":false,'
        '"pre_tokenizers":[{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true}]}}'
    )
    ggtools.edit(model, set={"ggtools.source": stored % 1}, in_place=True)
    ggtools.export(model, back := tmp_path / "back")
    config, tokenizer = (
        json.loads((back / f"{n}.json").read_text("utf-8")) for n in ("config", "tokenizer")
    )
    assert (config["model_type"], config["sliding_window"]) == ("mistral", 64)
    assert (tokenizer["normalizer"], tokenizer["added_tokens"][2]["lstrip"]) == (
        {"type": "NFC"},
        True,
    )
    ggtools.edit(model, set={"ggtools.source": stored % 2}, in_place=True)
    assert_refused(cli("export", model, tmp_path / "later"), "newer ggtools")
