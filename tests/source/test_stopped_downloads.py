"""Files of the right size with holes of zeros, and the zeros that real models have."""

import shutil

import numpy as np
import pytest

import ggtools
from ggtools.families.loading import load_source
from ggtools.files import LocalFile
from ggtools.source.loading import open_folder
from tests.benchmark import synthetic
from tests.support.files import assert_refused, change_weights, cli

UP, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"
DOWN, OUTPUT = "model.layers.1.mlp.down_proj.weight", "model.layers.1.self_attn.o_proj.weight"


def blank(folder, *places):
    def change(tensors):
        for name, where in places:
            tensors[name][where] = 0

    change_weights(folder, change)


def punch(folder, start, stop=None):
    np.memmap(folder / "model.safetensors", mode="r+")[start:stop] = 0


@pytest.mark.parametrize("name", [UP, DOWN, EMBEDDING, "model.norm.weight"])
def test_a_tensor_of_zeros_is_refused(sample, out, name):
    blank(sample, (name, ...))
    assert_refused(cli("convert", sample, out, "--quant", "q8_0"), name, "model.safetensors")
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("length", [1 << 14, 1 << 20, None])
@pytest.mark.parametrize("start", [1 << 16, 5 << 17, 9 << 17, 1 << 21])
def test_a_hole_or_a_missing_tail_is_refused(sample, out, start, length):
    punch(sample, start, length and start + length)
    assert_refused(cli("convert", sample, out), "zeros", "stopped early")


def test_a_hole_that_starts_in_the_last_row_of_another_read_is_found(sample):
    blank(sample, (UP, np.s_[15, 100:]), (UP, np.s_[16:32]))
    tensor = load_source(open_folder(sample)).tensors[UP]
    with pytest.raises(ggtools.GGToolsError, match="middle of row 15"):
        tensor.read(16, 32)


_PRUNED = np.random.default_rng(0).random((512, 256)) < 0.7
MEANT = {
    "padded vocabulary": [(EMBEDDING, np.s_[400:])],
    "padding token": [(EMBEDDING, 0)],
    "dead rows and padded columns": [(UP, np.s_[::7]), (UP, np.s_[:, -64:]), (UP, np.s_[:, :32])],
    "pruned, with dead rows": [(UP, _PRUNED), (UP, np.s_[::3])],
    "a layer that does nothing": [(DOWN, ...), (OUTPUT, ...)],
}


@pytest.mark.parametrize("kind", MEANT)
def test_zeros_that_are_meant_convert(sample, out, kind):
    blank(sample, *MEANT[kind])
    assert cli("convert", sample, out).status == 0


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("gemma3", "model.norm.weight"),
        ("qwen3.5", "model.layers.0.input_layernorm.weight"),
        ("gpt-oss", "model.layers.0.mlp.experts.down_proj_bias"),
    ],
)
def test_norms_stored_less_one_and_biases_may_be_zero(tiny, tmp_path, out, case, name):
    folder = shutil.copytree(tiny(case), tmp_path / "model")
    blank(folder, (name, ...))
    assert cli("convert", folder, out).status == 0


def test_the_model_is_still_read_once(sample, out, monkeypatch):
    counts, read = [], LocalFile.read

    def counting(file, offset, count):
        counts.append(count if file.name.endswith(".safetensors") else 0)
        return read(file, offset, count)

    monkeypatch.setattr(LocalFile, "read", counting)
    ggtools.convert(sample, out)
    assert 1 <= sum(counts) / (sample / "model.safetensors").stat().st_size < 1.01


def test_the_benchmarks_sparse_model_converts(tmp_path, out):
    folder = synthetic.save(tmp_path / "sparse", synthetic.many_experts(1, 4), sparse=True)
    assert cli("convert", folder, out, "--quant", "q4_k_m", "--no-tokenizer").status == 0
