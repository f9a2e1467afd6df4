"""LoRA adapters of encoders, merged."""

import numpy as np
import pytest

import ggtools
from tests.embedders.support import PAIRS, TEXTS, cosines, llama_outputs
from tests.support import oracles
from tests.support.files import assert_refused, cli


def adapted(folder, adapter, head="", **settings):
    peft, transformers = oracles.library("peft"), oracles.library("transformers")
    oracles.library("torch").manual_seed(0)
    base = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(adapter)
    return lambda ids: (
        model(input_ids=oracles.library("torch").tensor([ids]))[0][0].detach().numpy()
    )


@pytest.mark.parametrize("case", ["bert", "modernbert"])
def test_an_embedders_adapter_is_merged(made, out, case):
    adapter = out.with_name("adapter")
    run = adapted(made(case), adapter, target_modules="all-linear")
    ggtools.convert(made(case), out, lora=adapter, verify=True)
    ids, found = llama_outputs(out, TEXTS)
    assert cosines(found, np.array([run(each).mean(axis=0) for each in ids])).min() > 0.99999


def test_a_cross_encoders_adapter_is_merged(made, out):
    folder, adapter = made("bert-scores"), out.with_name("adapter")
    run = adapted(folder, adapter, "ForSequenceClassification", task_type="SEQ_CLS")
    ggtools.convert(folder, out, lora=adapter, verify=True)
    ids, scores = llama_outputs(out, PAIRS)
    np.testing.assert_allclose(scores, list(map(run, ids)), atol=3e-3)


@pytest.mark.parametrize("case", ["bert", "qwen3"])
def test_an_adapter_that_brings_a_classifier_is_not_taken_for_an_embedders(made, out, case):
    adapter = out.with_name("adapter")
    adapted(made(case), adapter, "ForSequenceClassification", task_type="SEQ_CLS")
    assert_refused(cli("convert", made(case), out, "--lora", adapter), "matches no weight")
