"""Calibration: importance, sensitivity, budgets and error feedback."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import ggtools
from ggtools.calibration import speed
from ggtools.calibration.allocation import allocate, allocate_in_time
from ggtools.calibration.feedback import Feedback
from ggtools.calibration.gradients import Tracing, back
from ggtools.calibration.sensitivity import _costs_in_sequences
from ggtools.dtypes import DTYPES, F32
from ggtools.files import LocalFile
from ggtools.formats import imatrix
from ggtools.model.parts import Linear
from ggtools.model.run import Run, Weight, computing
from ggtools.quant.codec import Guidance, encode
from ggtools.quant.layouts import LAYOUTS
from ggtools.runnable import open_runnable
from ggtools.tensors import InMemory
from tests.support import oracles
from tests.support.families import CASES
from tests.support.files import assert_refused, cli, set_value
from tests.support.logits import TEXT, assert_runs_as_in_llama_cpp
from tests.support.oracles import dequantize
from tests.support.places import MINI, ROOT

UNSEEN = ROOT / "LICENSE"
FAMILIES = [case for case in CASES if not case.startswith("llama-")]


@pytest.fixture(autouse=True)
def fewer_tokens(monkeypatch):
    monkeypatch.setattr("ggtools.conversion.calibrator.FEEDBACK_TOKENS", 1024)
    monkeypatch.setattr("ggtools.conversion.calibrator.SENSITIVITY_TOKENS", 256)


@pytest.mark.parametrize("dtype", LAYOUTS, ids=str)
def test_feedback_lowers_the_error_on_unseen_inputs(dtype):
    random, width = np.random.default_rng(0), 512 + 64 * (dtype.block == 32)
    inputs = (
        random.normal(size=(6000, 24)) @ random.normal(size=(24, width))
        + 2 * random.normal(size=(6000, width))
    ).astype("f4")
    weights = random.normal(size=(40, width)).astype("f4")
    plain = encode(weights.view(np.uint8), F32, dtype, Guidance(np.square(inputs).mean(axis=0)))
    losses = [
        np.square(inputs[5000:] @ (dequantize(data, dtype) - weights).T).sum()
        for data in (plain, Feedback(inputs[:5000], 2).encode(weights, dtype))
    ]
    assert losses[1] < 0.45 * losses[0]


@pytest.mark.parametrize(
    "case",
    [
        "llama-biases-head-dim",
        "qwen3",
        "gemma3",
        "gpt2",
        "olmo2",
        "granite",
        "phi3-longrope-partial",
        "lfm2",
        "deepseek-v3",
        "glm4-moe-lite",
        "muse-glimmer",
        "gpt-neox",
    ],
)
def test_gradients_match_finite_differences(tiny, case):
    layer = open_runnable(tiny(case)).model.layers[0]
    random = np.random.default_rng(0)
    ids = np.zeros((2, 12), int)
    x, g = random.normal(size=(2, 2, 12, 256)).astype("f4")
    with computing():
        gradient = back(layer, x, g, Tracing(ids, 1))
        for step in 3e-3 * random.normal(size=(3, *x.shape)).astype("f4"):
            change = np.vdot(g, layer(x + step, Run(ids, 1)) - layer(x - step, Run(ids, 1))) / 2
            assert np.vdot(gradient, step) == pytest.approx(
                change, abs=3e-5 * float(np.linalg.norm(gradient))
            )


def test_mambas_gradient_is_exact_but_for_its_keys_queries_and_steps(tiny):
    """With those held still, over more positions than one run of the scan."""
    mamba = open_runnable(tiny("nemotron-h")).model.layers[0].steps[0].branch.steps[1]
    rows = mamba.projection.weight.tensor.array().copy()
    rows[2 * 256 :, :128] = 0
    mamba = replace(mamba, projection=Linear(Weight("in", InMemory.of(rows))))
    ids = np.zeros((2, 80), int)
    x, g, step = np.random.default_rng(0).normal(size=(3, 2, 80, 256)).astype("f4")
    step[..., 128:] = 0
    step *= 3e-3
    with computing():
        change = np.vdot(g, mamba(x + step, Run(ids, 1)) - mamba(x - step, Run(ids, 1))) / 2
        assert np.vdot(back(mamba, x, g, Tracing(ids, 1)), step) == pytest.approx(change, rel=1e-2)


def test_allocation_is_the_best_of_all_choices():
    random, types = np.random.default_rng(0), [DTYPES[name] for name in ("Q2_K", "Q4_K", "Q6_K")]
    tensors = {
        str(i): {t: (32 * t.size * n, c / 4**t.bits) for t in types}
        for i, (n, c) in enumerate(zip(random.integers(1, 4, 6), random.random(6), strict=True))
    }
    totals = [
        np.sum(choice, axis=0)
        for choice in itertools.product(*(each.values() for each in tensors.values()))
    ]
    for budget in np.quantile([size for size, _ in totals], [0, 0.3, 0.7]).astype(int).tolist():
        size, cost = np.sum(
            [tensors[name][dtype] for name, dtype in allocate(tensors, budget, 0).items()], axis=0
        )
        assert size <= budget
        assert cost == pytest.approx(min(c for s, c in totals if s <= budget))


def test_allocation_gives_up_some_fidelity_to_stay_fast():
    types = [DTYPES[name] for name in ("Q3_K", "Q4_K", "Q5_K", "Q6_K")]
    weights = 256 * 32
    tensors = {
        str(i): {t: (t.nbytes(weights), harm / 4**t.bits) for t in types}
        for i, harm in enumerate(np.geomspace(1, 300, 40))
    }
    work = dict.fromkeys(tensors, weights)
    plain = dict.fromkeys(tensors, DTYPES["Q4_K"])
    budget = 40 * DTYPES["Q4_K"].nbytes(weights)
    limit = 1.2 * speed.generation_time(plain, work)
    free = allocate(tensors, budget, 0)
    fast = allocate_in_time(tensors, budget, 0, work, limit)
    assert speed.generation_time(fast, work) <= limit < speed.generation_time(free, work)
    costs = [sum(tensors[n][t][1] for n, t in each.items()) for each in (free, fast, plain)]
    assert costs[0] < costs[1] < costs[2]


def test_importance_equals_llama_imatrixs_and_llama_quantize_takes_it(out):
    ggtools.convert(MINI, out, "f32")
    text, ours, expected = (
        out.with_name(name) for name in ("text.txt", "ours.gguf", "theirs.gguf")
    )
    text.write_text(TEXT * 4, "utf-8")
    length = len(oracles.llama_ids(out, TEXT * 4))
    assert cli("calibrate", MINI, ours, "--text", text).status == 0
    text.write_text(
        TEXT * 12, "utf-8"
    )  # llama-imatrix wants two chunks' worth, and is given one to run.
    oracles.run(
        "llama-imatrix",
        "-m",
        out,
        "-f",
        text,
        "-c",
        length,
        "-b",
        length,
        "--chunks",
        1,
        "--no-ppl",
        "-o",
        expected,
    )
    found = imatrix.read(LocalFile.at(ours))
    for name, entry in imatrix.read(LocalFile.at(expected)).items():
        np.testing.assert_allclose(found[name].means(), entry.means(), rtol=0.02)
    oracles.run(
        "llama-quantize", "--imatrix", ours, out, quantized := out.with_name("q.gguf"), "iq2_xs", 2
    )
    assert ggtools.verify(MINI, quantized).ok


@pytest.mark.parametrize("case", FAMILIES)
def test_every_family_calibrates_within_its_mixs_bytes(tiny, out, case):
    plain, quick, best = (
        ggtools.convert(tiny(case), out.with_name(f"{m}.gguf"), "q4_k", calibrate=m).files[0]
        for m in ("none", "quick", "best")
    )
    assert quick.tensors == plain.tensors
    assert best.size <= plain.size
    reports = {
        report.file: report
        for report in ggtools.rank(tiny(case), [plain.path, quick.path, best.path], text=UNSEEN)
    }
    assert all(report.ok for report in reports.values())
    assert reports[str(best.path)].kl < reports[str(plain.path)].kl
    assert_runs_as_in_llama_cpp(best.path, case)


def test_best_gives_short_blocks_to_a_weight_whose_inputs_have_an_outlier(sample, out):
    set_value(sample, 300, "model.norm.weight", 0)
    set_value(sample, 0, "model.embed_tokens.weight", (slice(None), 0))
    logits = {}
    for mix, method in (("f32", "none"), ("q4_k", "norms"), ("q4_k", "best")):
        ggtools.convert(sample, out, mix, calibrate=method, force=True)
        logits[method] = oracles.llama_logits(out, "The quick brown fox")[1]
    assert DTYPES[oracles.tensor_types(out)["token_embd.weight"]].block <= 32
    assert np.std(logits["best"] - logits["none"]) < 0.7 * np.std(logits["norms"] - logits["none"])


def test_experts_that_the_text_never_reaches_are_still_written(tiny, out, monkeypatch):
    monkeypatch.setattr("ggtools.conversion.calibrator.FEEDBACK_TOKENS", 2)
    monkeypatch.setattr("ggtools.conversion.quick.TOKENS", 2)
    for method in ("quick", "best"):
        assert (
            ggtools.convert(tiny("mixtral"), out, calibrate=method, verify=True, force=True)
            .files[0]
            .quant
            == "q4_k_m"
        )


@pytest.mark.parametrize("size", [500_000, 777_777, 1_300_000, 2_000_000])
def test_a_budget_is_met_and_filled(out, size):
    assert cli("convert", MINI, out, "--size", size, "--verify").status == 0
    assert 0.99 * size <= out.stat().st_size <= size


def test_a_float_mix_in_a_calibrated_ladder_stays_what_it_is(out):
    files = ggtools.convert(MINI, out.with_name("{quant}"), "f16,q4_k", calibrate="best").files
    assert {tensor.type for tensor in files[0].tensors} == {"F16", "F32"}


def test_budgets_beyond_either_end(out):
    result = cli("convert", MINI, out, "--bits", 1.5)
    assert_refused(result, "smallest possible")
    smallest = int(result.err.split("has ")[1].split()[0].replace(",", ""))
    assert ggtools.convert(MINI, out, size=smallest).files[0].size == smallest
    lossless = ggtools.convert(MINI, out.with_name("lossless.gguf")).files[0].path
    assert (
        ggtools.convert(MINI, out, size="1GB", force=True).files[0].path.read_bytes()
        == lossless.read_bytes()
    )


def test_best_gives_the_same_bytes_twice_and_again_from_its_recipe(out):
    recipe, again = out.with_name("recipe.json"), out.with_name("again.gguf")
    assert (
        "of memory" in cli("convert", MINI, out, "--calibrate", "best", "--save-recipe", recipe).err
    )
    ggtools.convert(MINI, again, calibrate="best", threads=1)
    assert again.read_bytes() == out.read_bytes()
    ggtools.convert(MINI, again, "q4_k", calibrate="best", recipe=recipe, force=True)
    assert again.read_bytes() == out.read_bytes()
    ggtools.convert(MINI, again, recipe=recipe, force=True)
    assert oracles.tensor_types(again) == oracles.tensor_types(out)


def test_a_version_1_recipe_opens_and_others_are_refused(out):
    recipe = out.with_name("recipe.json")
    good = {"format": "ggtools-recipe", "version": 1, "types": {"blk.0.ffn_up.weight": "q2_k"}}
    recipe.write_text(json.dumps(good), "utf-8-sig")
    ggtools.convert(MINI, out, "q8_0", recipe=recipe)
    assert oracles.tensor_types(out)["blk.0.ffn_up.weight"] == "Q2_K"
    for change, words in (
        ({"version": 2}, "version 2"),
        ({"types": {"blk.9.x": "q2_k"}}, "another model"),
    ):
        recipe.write_text(json.dumps(good | change))
        assert_refused(cli("convert", MINI, out, "--force", "--recipe", recipe), words)


@pytest.mark.parametrize("method", ["quick", "best"])
def test_a_nan_weight_is_named(sample, out, method):
    set_value(sample, np.nan)
    assert_refused(
        cli("convert", sample, out, "--calibrate", method), "blk.1.ffn_up.weight holds NaN"
    )


def test_calibration_helps_a_real_model(out):
    folder = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    files = [
        ggtools.convert(folder, out.with_name(f"{m}.gguf"), "q4_0", calibrate=m).files[0].path
        for m in ("none", "quick", "best")
    ]
    ranked = ggtools.rank(folder, files, text=UNSEEN)
    assert [(report.file, report.ok) for report in ranked] == [
        (str(file), True) for file in reversed(files)
    ]


def test_feedback_spares_the_first_token_where_that_counts_most():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(2000, 256)).astype("f4")
    sinks = (random.normal(size=256) + 0.05 * random.normal(size=(9, 256))).astype("f4")
    weights = random.normal(size=(32, 256)).astype("f4")
    dtype = DTYPES["Q2_K"]
    plain, sparing = (
        dequantize(Feedback(inputs, 1, sinks=given).encode(weights, dtype), dtype) - weights
        for given in (None, 20 * sinks[1:])
    )
    assert np.square(sparing @ sinks[0]).sum() < 0.2 * np.square(plain @ sinks[0]).sum()
    assert np.square(sparing).sum() < 1.15 * np.square(plain).sum()


def test_an_error_that_a_sequences_tokens_share_costs_more():
    random = np.random.default_rng(0)

    def coherence(shared):
        x, g = (
            (random.normal(size=(8, 32, 64)) + shared * random.normal(size=(8, 1, 64))).astype("f4")
            for _ in range(2)
        )
        together, apart = _costs_in_sequences(x.reshape(-1, 64), g.reshape(-1, 64), 32)
        return together / apart

    assert coherence(0) == pytest.approx(1, rel=0.1)
    assert coherence(1) == pytest.approx(1 + 31 / 4, rel=0.25)  # Each pair correlates by 1/2 x 1/2.
