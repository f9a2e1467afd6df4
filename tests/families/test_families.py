"""Every family and kind of RoPE, judged by transformers and llama.cpp."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import ggtools
from ggtools.families.loading import config_classes, parse_config
from tests.support import oracles
from tests.support.families import CASES, STORED_BUFFERS, USES_GELU, WRAPPED, save_model
from tests.support.files import Broken, change_json
from tests.support.logits import (
    TEXT,
    assert_close,
    assert_noted_if_recent,
    assert_runs_as_in_llama_cpp,
    our_logits,
)
from tests.support.tokenizers_ import source_ids

every_case = pytest.mark.parametrize("case", [*CASES, *WRAPPED])
TEXT_ONLY = [case for case in CASES if case != "muse-glimmer"]


@every_case
def test_llama_cpp_and_both_forward_passes_agree_with_transformers(tiny, case, out):
    folder = tiny(case)
    ggtools.convert(folder, out, "f32")
    ids, logits = oracles.llama_logits(out, TEXT)
    assert ids[: len(source_ids(folder, TEXT, True))] == source_ids(folder, TEXT, True)
    assert len(ids) > 32  # Past every window and original context in the cases.
    expected = oracles.transformers_logits(folder, ids)
    assert_close(logits, expected, 2e-2 if case.startswith(USES_GELU) else 1e-3)
    assert_close(our_logits(folder, ids), expected, 1e-3)
    assert_close(our_logits(out, ids), expected, 1e-3)


@every_case
def test_verify_passes_the_file_and_fails_a_broken_copy(tiny, case, out):
    report = ggtools.convert(tiny(case), out, "f32", verify=True).files[0].report
    assert report.ok
    assert report.agreement.max_logit_difference < 1e-3
    broken = Broken(out)
    name = next(n for n in broken.tensors if re.match(r"blk.1.attn_q(kv|_b)?\.weight", n))
    broken.alter(name, lambda rows: np.roll(rows, 1, axis=0))
    report = ggtools.verify(tiny(case), broken.save(out.with_name("broken.gguf")))
    assert name in report.faults[0]
    assert report.first_bad_layer == 1


@every_case
def test_q4_k_loads_and_verifies(tiny, case, out):
    assert ggtools.convert(tiny(case), out, "q4_k", verify=True).files[0].report.ok
    assert_runs_as_in_llama_cpp(out, case)


@every_case
def test_generating_with_a_cache_equals_running_all_at_once(tiny, case):
    prompt = list(range(40, 76))
    result = ggtools.generate(tiny(case), prompt, max_tokens=5)
    logits = our_logits(tiny(case), prompt + list(result.ids[:-1]))[len(prompt) - 1 :]
    assert [step.chosen.logit for step in result.steps] == pytest.approx(
        logits.max(axis=1), abs=2e-3
    )


@pytest.mark.parametrize("case", TEXT_ONLY)
def test_export_restores_the_model(tiny, case, out):
    folder, back = tiny(case, "bfloat16"), out.parent / "back"
    ggtools.convert(folder, out, "bf16")
    ggtools.export(out, back)
    original, restored = (oracles.load_in_transformers(each) for each in (folder, back))
    stored = load_file(back / "model.safetensors")
    assert {str(array.dtype) for array in stored.values()} == {"bfloat16"}
    for name, tensor in original.state_dict().items():
        is_shifted = "norm" in name and case.startswith(("gemma", "qwen3.5"))
        np.testing.assert_allclose(
            restored.state_dict()[name], tensor, rtol=0, atol=1e-6 * is_shifted
        )
    ids = source_ids(folder, TEXT, True)
    assert (
        oracles.library("transformers").AutoTokenizer.from_pretrained(back)(TEXT).input_ids == ids
    )
    assert_close(*(oracles.transformers_logits(each, ids) for each in (restored, original)), 1e-3)


@pytest.mark.parametrize("case", WRAPPED)
def test_a_wrapper_gives_its_text_model(tiny, case, out):
    notes = ggtools.convert(tiny(case), out, "f32").notes
    assert case == "gemma4-wrapped" or any("left out: " in note and "vis" in note for note in notes)
    ggtools.export(out, out.parent / "back")
    ids = list(range(40, 80))
    assert_close(
        *(oracles.transformers_logits(each, ids) for each in (out.parent / "back", tiny(case))),
        1e-3,
    )


@pytest.mark.parametrize("case", TEXT_ONLY)
def test_size_counts_what_transformers_and_convert_do(tiny, case, out):
    size, model = ggtools.size(tiny(case)), oracles.load_in_transformers(tiny(case))
    scalars = sum(b.numel() for name, b in model.named_buffers() if name.endswith(STORED_BUFFERS))
    assert size.parameters == sum(size.shares.values()) == model.num_parameters() + scalars
    assert size.file_sizes["q4_k_m"] == ggtools.convert(tiny(case), out, "q4_k").files[0].size


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "qwen3.5-moe"])
def test_fused_experts_give_the_same_file_as_experts_apart(tmp_path, case, out):
    folders = [
        save_model(tmp_path / str(n) / "model", case, save={"save_original_format": n})
        for n in (True, False)
    ]
    fused = [any("gate_up_proj" in name for name in ggtools.open(each).tensors) for each in folders]
    assert fused[1] and (case == "qwen3.5-moe" or not fused[0])
    for index, folder in enumerate(folders):
        ggtools.convert(folder, out.with_name(f"{index}.gguf"), "q8_0", verify=True)
    assert out.with_name("0.gguf").read_bytes() == out.with_name("1.gguf").read_bytes()


@pytest.mark.parametrize("case", [case for case in CASES if "rope_parameters" in CASES[case][1]])
def test_the_rope_spelling_of_transformers_4_gives_the_same_file(tiny, case, tmp_path, out):
    import shutil

    def respell(config):
        settings = config.pop("rope_parameters")
        config["rope_theta"] = settings.pop("rope_theta")
        settings["type"] = settings.pop("rope_type").upper()
        config["rope_scaling"] = settings

    older = shutil.copytree(tiny(case), tmp_path / "older")
    change_json(older / "config.json", respell)
    ggtools.convert(tiny(case), out)
    ggtools.convert(older, out.with_name("older.gguf"))
    difference = ggtools.diff(out, out.with_name("older.gguf"))
    assert {key.name for key in difference.metadata} <= {"general.name", "ggtools.source"}
    assert not (difference.changed or difference.added or difference.removed)


@pytest.mark.parametrize("model_type", sorted(config_classes().keys() - {"kimi_k2"}))
def test_defaults_are_those_of_transformers(model_type):
    theirs = oracles.library("transformers").AutoConfig.for_model(model_type)
    odd_heads = {"head_dim": 128} if model_type == "glm4_moe" else {}  # Its default is 42.
    theirs.update(odd_heads)
    ours = parse_config({"model_type": model_type} | odd_heads)
    spelled = parse_config(json.loads(theirs.to_json_string(use_diff=False)))
    for key, value in ours.defaults.items():
        stated = theirs.to_dict().get(ours.spelling(key))
        if None not in (value, stated) and key != "rope_parameters":
            assert value == stated, key
    assert ours.layer_types == spelled.layer_types
    for layer in range(ours.num_layers):
        facts = [
            (
                c.head_size(layer),
                c.num_kv_heads(layer),
                c.window(layer),
                r.kind,
                r.theta,
                r.dimensions,
                r.factor,
                r.magnitude,
                r.divisors,
            )
            for c, r in ((ours, ours.rope(layer)), (spelled, spelled.rope(layer)))
        ]
        assert facts[0] == facts[1]


@every_case
def test_an_older_llama_cpp_runs_the_file_unless_a_note_says_not(tiny, case, out):
    """Users run older builds than the one that judges the rest."""
    assert_noted_if_recent(ggtools.convert(tiny(case), out, "f32").notes, out)


@pytest.mark.parametrize("case", CASES)
def test_tensor_types_are_llama_quantizes(tiny, case, out):
    ggtools.convert(tiny(case), lossless := out.with_name("f32.gguf"), "f32")
    for mix in ("q4_k_m", "q3_k_m"):
        oracles.run("llama-quantize", lossless, theirs := out.with_name("theirs.gguf"), mix, 1)
        ggtools.convert(tiny(case), out, mix, calibrate="norms", force=True)
        assert oracles.tensor_types(out) == oracles.tensor_types(theirs)


def test_muse_glimmer_is_exported_in_its_only_type_that_has_a_head(tiny, out):
    folder = tiny("muse-glimmer")
    ggtools.convert(folder, out, "f32")
    ggtools.export(out, back := out.parent / "back")
    restored, report = oracles.library("transformers").AutoModelForImageTextToText.from_pretrained(
        back, output_loading_info=True
    )
    assert all(name.startswith("model.vision_") for name in report["missing_keys"])
    ids = list(range(40, 80))
    assert_close(*(oracles.transformers_logits(each, ids) for each in (restored, folder)), 1e-3)
    text = restored.model.language_model.num_parameters() + restored.lm_head.weight.numel()
    assert ggtools.size(folder).parameters == text


def test_llama_cpps_converter_loses_gemma_3s_pattern_and_verify_is_right_to_say_so(tiny, out):
    """It writes no sliding_window_pattern, so llama.cpp assumes the released models' six."""
    oracles.their_conversion(tiny("gemma3"), out)
    assert any("sliding window" in fault for fault in ggtools.verify(tiny("gemma3"), out).faults)
    ids, logits = oracles.llama_logits(out, TEXT)
    expected = oracles.transformers_logits(tiny("gemma3"), ids)[:, : logits.shape[1]]
    assert abs(logits - expected).max() > 0.5 * expected.std()

    ggtools.edit(out, set={"gemma3.attention.sliding_window_pattern": 3}, in_place=True)
    assert_close(oracles.llama_logits(out, TEXT)[1], expected, 2e-2)
    assert ggtools.verify(tiny("gemma3"), out).first_bad_layer is None
