"""`split` and `merge`, judged by llama.cpp and transformers."""

import gguf
import numpy as np
import pytest

import ggtools
from tests.support import oracles
from tests.support.files import (
    assert_refused,
    cli,
)
from tests.support.logits import TEXT
from tests.support.places import MINI


@pytest.mark.parametrize("limit", [80_000, 200_000, 10**9])
def test_gguf_parts_work_in_llama_cpp_and_merge_back(model, limit):
    result = ggtools.split(model, model.with_name("part.gguf"), limit)
    too_large = [path for path in result.paths if path.stat().st_size > limit]
    assert len(too_large) == len(result.notes) == (2 if limit == 80_000 else 0)
    assert all(len(gguf.GGUFReader(path).tensors) == 1 for path in too_large)
    np.testing.assert_array_equal(
        oracles.llama_logits(result.paths[0], TEXT)[1], oracles.llama_logits(model, TEXT)[1]
    )
    assert cli("merge", result.paths[0], merged := model.with_name("merged.gguf")).status == 0
    assert merged.read_bytes() == model.read_bytes()
    assert cli("diff", result.paths[0], model).status == 0
    oracles.run(
        "llama-gguf-split", "--merge", result.paths[0], theirs := model.with_name("theirs.gguf")
    )
    assert ggtools.diff(theirs, model).equal


def test_llama_gguf_splits_parts_are_read_and_a_missing_one_is_named(model):
    oracles.run("llama-gguf-split", "--split-max-tensors", 8, model, model.with_name("theirs"))
    first = model.with_name("theirs-00001-of-00003.gguf")
    assert ggtools.diff(first, model).equal
    model.with_name("theirs-00003-of-00003.gguf").unlink()
    assert_refused(
        cli("merge", first, model.with_name("merged.gguf")), "theirs-00003-of-00003.gguf"
    )


def test_safetensors_parts_work_in_transformers_and_merge_back(tmp_path):
    parts = ggtools.split(MINI, tmp_path / "shards", "1MB").paths
    shards = [path for path in parts if path.suffix == ".safetensors"]
    assert len(shards) == 3 and all(path.stat().st_size <= 10**6 for path in shards)
    np.testing.assert_array_equal(
        *(oracles.transformers_logits(f, [1, 2, 3]) for f in (tmp_path / "shards", MINI))
    )
    ggtools.merge(shards[0], tmp_path / "merged.safetensors")
    assert (tmp_path / "merged.safetensors").read_bytes() == (
        MINI / "model.safetensors"
    ).read_bytes()
