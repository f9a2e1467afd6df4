"""`--calibrate norms`, judged by where each norm's output really goes in the forward pass."""

import shutil

import gguf
import numpy as np
import pytest

import ggtools
from ggtools.calibration.prior import from_norms
from ggtools.conversion.choose import quantizable
from ggtools.conversion.translate import open_model
from ggtools.families.common.runtime import build_from_gguf
from ggtools.model.parts import Norm
from ggtools.model.run import Run, computing
from tests.support.families import CASES
from tests.support.files import change_weights, read_gguf

ONE_OF_EACH = {model_type: case for case, (model_type, _) in reversed(CASES.items())}


def trace(checkpoint, monkeypatch):
    """For each matrix that is given a norm's output: that norm, and the output."""
    outputs, found, normalize = [], {}, Norm.__call__

    def recording(norm, x, run):
        out = normalize(norm, x, run)
        outputs.append((norm, out.reshape(-1, out.shape[-1]).copy()))
        return out

    def observe(weight, x):
        for norm, out in outputs:
            if out.shape[1] == x.shape[1] and (out == x[0]).all(axis=1).any():
                found[weight.name] = norm, out

    model = build_from_gguf(checkpoint)
    run = Run(np.arange(3, 67)[None], 1, observer=observe)
    with monkeypatch.context() as patch, computing():
        patch.setattr(Norm, "__call__", recording)
        model.logits(model.hidden(run), run)
    return {name: found[name] for name in quantizable(checkpoint) if name in found}


@pytest.mark.parametrize("case", [*ONE_OF_EACH.values(), "gemma4-moe", "llama-tied-mqa"])
def test_each_matrix_gets_the_importance_of_the_norm_that_feeds_it(tiny, monkeypatch, case):
    checkpoint = open_model(tiny(case)).gguf
    fed = trace(checkpoint, monkeypatch)
    guidance = from_norms(checkpoint, quantizable(checkpoint))
    assert fed
    assert guidance.keys() == fed.keys()
    for name, (norm, _) in fed.items():
        squares = sum(part.tensor.array() ** 2 for part in (norm.weight, norm.bias) if part)
        floor = guidance[name][0].importance - squares
        np.testing.assert_allclose(floor, floor.mean(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("case", ["llama", "qwen3.5", "qwen3.5-moe", "gpt-oss", "gemma4-moe"])
def test_it_lowers_the_error_in_each_matrixs_outputs(tiny, tmp_path, out, monkeypatch, case):
    def spread(tensors):
        random = np.random.default_rng(0)
        for name in sorted(name for name in tensors if "norm" in name):
            tensors[name] *= random.lognormal(0, 1, tensors[name].shape)

    folder = shutil.copytree(tiny(case), tmp_path / "model")
    change_weights(folder, spread)
    checkpoint = open_model(folder).gguf
    fed = trace(checkpoint, monkeypatch)

    def errors(method):
        ggtools.convert(folder, out, "q4_k", calibrate=method, force=True)
        tensors, result = read_gguf(out)[1], {}
        for name in (name for name in fed if "ffn" in name):
            change = gguf.dequantize(*tensors[name]) - checkpoint.tensors[name].array()
            result[name] = np.linalg.norm(change @ fed[name][1].T)
        return result

    plain, guided = errors("none"), errors("norms")
    assert plain
    assert not [name for name in plain if guided[name] >= plain[name]]
