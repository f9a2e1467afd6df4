"""`check` and `repair` on embedders and rerankers."""

import pytest

import ggtools


@pytest.mark.parametrize("case", ["bert", "qwen3", "xlm-roberta-scores"])
def test_it_passes_and_gets_its_pooling_back(made, out, case):
    ggtools.convert(made(case), out, "f16")
    checkup = ggtools.check(out)
    assert (checkup.kind, checkup.faults) == ("embedder or reranker", ())
    key = ggtools.read_key(out, "general.architecture") + ".pooling_type"
    ggtools.edit(out, set={key: 2}, in_place=True)
    (change,) = ggtools.repair(out, source=made(case), in_place=True).changes
    assert change.name == key
