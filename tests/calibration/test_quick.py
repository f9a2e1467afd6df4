"""The default calibration: a few tokens, run while the file is written."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggtools
from ggtools.files import LocalFile
from tests.support import oracles
from tests.support.files import cli, set_value
from tests.support.places import MINI, ROOT

HEAD = "token_embd.weight"


@pytest.fixture
def outlier(sample):
    """One input of the tied head is huge, and the head ignores it, as in GPT-2."""
    set_value(sample, 300, "model.norm.weight", 0)
    set_value(sample, 0, "model.embed_tokens.weight", (slice(None), 0))
    return sample


def converted(source, path, quant="q4_k", **options):
    return ggtools.convert(source, path, quant, force=True, **options).files[0].path.read_bytes()


def test_quick_is_the_default(out):
    default = converted(MINI, out)
    assert default == converted(MINI, out, calibrate="quick")
    assert default != converted(MINI, out, calibrate="norms")


def test_a_text_takes_the_place_of_the_built_in_sentence(out):
    assert converted(MINI, out, text=ROOT / "LICENSE") != converted(MINI, out)


@pytest.mark.parametrize("case", ["llama", "mixtral", "phi3-longrope-partial"])
def test_the_bytes_do_not_depend_on_who_works(tiny, out, case):
    expected = converted(tiny(case), out, threads=1)
    assert converted(tiny(case), out, threads=5) == expected
    with ThreadPoolExecutor(3) as executor:
        assert converted(tiny(case), out, executor=executor) == expected


def test_a_ladder_holds_the_files_that_single_conversions_give(out):
    ladder = ggtools.convert(MINI, out.with_name("{quant}.gguf"), "f16,q5_0,q3_k_m")
    for file in ladder.files:
        assert file.path.read_bytes() == converted(MINI, out, file.quant)


def test_each_layers_weights_are_read_once(out, monkeypatch):
    converted(MINI, out)
    counts = []
    read = LocalFile.read

    def counting(self, offset, count):
        counts.append(count)
        return read(self, offset, count)

    monkeypatch.setattr(LocalFile, "read", counting)
    totals = {}
    for method in ("norms", "quick"):
        counts.clear()
        converted(MINI, out, calibrate=method)
        totals[method] = sum(counts)
    assert totals["norms"] > 0.9 * (MINI / "model.safetensors").stat().st_size
    assert totals["quick"] < 1.1 * totals["norms"]


def test_a_model_that_cannot_be_run_falls_back_to_the_norms(out):
    result = ggtools.convert(MINI, out, "q4_k", tokenizer=False)
    assert any("norms" in note for note in result.notes)
    assert out.read_bytes() == converted(MINI, out, tokenizer=False, calibrate="norms")


def test_an_outlier_gets_small_blocks_and_llama_cpp_does_better(outlier, out):
    logits = {}
    sizes = {}
    for mix, method in (("f32", "none"), ("q4_k", "norms"), ("q4_k", "quick")):
        result = ggtools.convert(outlier, out, mix, calibrate=method, force=True, verify=True)
        logits[method] = oracles.llama_logits(out, "The quick brown fox")[1]
        sizes[method] = out.stat().st_size
    assert oracles.tensor_types(out)[HEAD] == "Q5_1"
    assert any(f"{HEAD} is Q5_1, not Q6_K" in note for note in result.notes)
    assert result.files[0].size == sizes["quick"] < sizes["norms"]
    errors = {method: np.std(logits[method] - logits["none"]) for method in ("norms", "quick")}
    assert errors["quick"] < 0.7 * errors["norms"]


def test_predicted_sizes_are_never_exceeded(outlier, out):
    plan = ggtools.convert(outlier, out, "q4_k", dry_run=True)
    predicted = ggtools.size(outlier)
    assert len(converted(outlier, out)) <= plan.files[0].size == predicted.file_sizes["q4_k_m"]
    assert any("no more bytes" in note for note in plan.notes)


@pytest.mark.parametrize(
    "options", [["--calibrate", "norms"], ["--tensor-type", "token_embd=q6_k"]]
)
def test_a_type_that_was_asked_for_stays(outlier, out, options):
    assert cli("convert", outlier, out, "--quant", "q4_k", *options).status == 0
    assert oracles.tensor_types(out)[HEAD] == "Q6_K"


def test_a_changed_type_reaches_the_parts_and_the_recipe(outlier, out):
    recipe = out.with_name("recipe.json")
    result = ggtools.convert(
        outlier, out, "q4_k", split_size="200KB", save_recipe=recipe, verify=True
    )
    assert {t.name: t.type for t in result.files[0].tensors}[HEAD] == "Q5_1"
    again = out.with_name("again.gguf")
    ggtools.convert(outlier, again, recipe=recipe, calibrate="none")
    assert oracles.tensor_types(again)[HEAD] == "Q5_1"


def test_the_default_is_nearer_a_real_source_than_the_norms(out):
    folder = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    files = [out.with_name("norms.gguf"), out]
    ggtools.convert(folder, files[0], "q4_0", calibrate="norms")
    ggtools.convert(folder, files[1], "q4_0")
    first, second = ggtools.rank(folder, files, text=ROOT / "LICENSE")
    assert first.file == str(out)
    assert first.kl < 0.9 * second.kl
