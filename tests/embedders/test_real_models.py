"""Released models: llama.cpp against transformers and sentence-transformers."""

import numpy as np
import pytest

import ggtools
from ggtools.checks.tokens import HARD_TEXTS
from tests.embedders import support
from tests.embedders.support import TEXTS, cosines, hub_embedder, llama_outputs
from tests.ops.test_modelfile import ollama  # noqa: F401
from tests.support import oracles

MINI = "sentence-transformers/all-MiniLM-L6-v2"
UNCASED = (MINI, "intfloat/e5-small-v2")
OTHERS = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)
CRUDELY_STRIPPED = [text for text in HARD_TEXTS if "한국어" in text or "हिन्दी" in text]


@pytest.mark.parametrize("name", UNCASED + OTHERS)
def test_llama_cpp_gives_the_ids_and_the_vectors(name, out):
    folder = hub_embedder(name)
    unreachable = CRUDELY_STRIPPED if name in UNCASED else []
    texts = [text for text in (*TEXTS, *HARD_TEXTS) if text not in unreachable]
    ids, expected = support.their_vectors(folder, texts)
    for quant, least in (("f32", 0.9995), ("q8_0", 0.995)):
        result = ggtools.convert(folder, out, quant, force=True, verify=quant == "q8_0")
        found_ids, found = llama_outputs(out, texts)
        assert found_ids == ids
        print(name, quant, cosines(found, expected).min())
        assert cosines(found, expected).min() > least
    assert ("Korean" in " ".join(result.notes)) == (name in UNCASED)


def test_a_cross_encoder_keeps_its_scores_but_for_the_second_token_type(out):
    folder = hub_embedder("cross-encoder/ms-marco-MiniLM-L6-v2")
    report = ggtools.convert(folder, out, verify=True).files[0].report
    assert any("token type" in limit for limit in report.limits)
    ids, scores = llama_outputs(out, support.PAIRS)
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(*map(list, zip(*support.PAIRS, strict=True)))
    assert ids == encoded["input_ids"]
    np.testing.assert_allclose(scores, support.their_scores(folder, ids), atol=0.03)
    typed = support.their_scores(folder, ids, encoded["token_type_ids"])
    print(scores.ravel(), typed.ravel())
    assert scores.argmax() == typed.argmax() == 0


def test_ollama_answers_an_embed_call(ollama, out):  # noqa: F811
    folder = hub_embedder(MINI)
    ggtools.convert(folder, out, "q8_0")
    ollama.create("embedder", out)
    assert "Ollama keeps the accents" in " ".join(ggtools.modelfile(out).notes)
    texts = [text.replace("é", "e") for text in TEXTS]
    found = np.array(ollama.call("embed", {"model": "embedder", "input": texts})["embeddings"])
    assert cosines(found, support.their_vectors(folder, TEXTS)[1]).min() > 0.995
