"""`diff` of GGUF files and of folders."""

import gguf
import numpy as np
import pytest

import ggtools
from tests.support.files import (
    Broken,
    assert_refused,
    change_weights,
    cli,
    read_gguf,
)
from tests.support.places import MINI

UP = "blk.1.ffn_up.weight"


def test_diff_lists_keys_and_tensors_with_the_worst_first(model):
    assert cli("diff", model, model).status == 0
    other = model.with_name("other.gguf")
    ggtools.convert(MINI, other, "q4_k", tensor_types={"1.ffn_up": "q8_0", "0.attn_k": "q2_k"})
    file = Broken(other)
    file.tensors["extra"] = file.tensors.pop("output_norm.weight")
    file.set("general.name", "changed")
    result = cli("diff", model, file.save(other), "--json")
    assert (result.status, result.json["added"], result.json["removed"]) == (
        1,
        ["extra"],
        ["output_norm.weight"],
    )
    assert [key["name"] for key in result.json["metadata"]] == ["general.name"]
    assert [(t["name"], t["types"]) for t in result.json["changed"]] == [
        ("blk.0.attn_k.weight", ["Q4_K", "Q2_K"]),
        (UP, ["Q4_K", "Q8_0"]),
    ]
    a, b = (gguf.quants.dequantize(*read_gguf(path)[1][UP]) for path in (model, other))
    assert result.json["changed"][1]["rmse"] == pytest.approx(
        np.sqrt(np.mean((a - b) ** 2)), rel=1e-4
    )
    assert "Q4_K -> Q2_K" in cli("diff", model, other).out
    assert_refused(cli("diff", model, MINI), "verify")


def test_diff_sees_one_changed_value_in_safetensors(sample):
    change_weights(sample, lambda t: t["model.norm.weight"].__setitem__(0, 9))
    assert [change.name for change in ggtools.diff(MINI, sample).changed] == ["model.norm.weight"]
