"""Gradients through experts. They treat the routing as fixed, and so do the judges."""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest

from ggtools.calibration.gradients import Tracing, back
from ggtools.families.common.source import decoder_of
from ggtools.families.loading import load_source
from ggtools.model.experts import Experts
from ggtools.model.run import Run, computing
from ggtools.runnable import open_runnable
from ggtools.source.loading import open_folder
from tests.support import oracles

IDS = np.zeros((2, 12), int)
X, G, STEP = np.random.default_rng(0).normal(size=(3, 2, 12, 256)).astype("f4")


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "qwen3.5-moe", "gpt-oss"])
def test_gradients_at_the_input_and_of_each_expert_are_autograds(tiny, case):
    torch = oracles.library("torch")
    theirs = oracles.load_in_transformers(tiny(case)).model.layers[0].mlp
    for name, module in theirs.named_children():
        if name in ("gate", "router", "shared_expert_gate"):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    x = torch.tensor(X, requires_grad=True)
    output = theirs(x)
    (output[0] if isinstance(output, tuple) else output).backward(torch.tensor(G))

    source = load_source(open_folder(tiny(case)))
    builder = decoder_of(source.config, source.tensors)
    downs = np.zeros(theirs.experts.down_proj.shape, "f4")

    def record(weight, inputs, at_outputs, _):
        if weight.expert is not None and ("down" in weight.name or "w2" in weight.name):
            change = at_outputs.T @ inputs
            downs[weight.expert] = change.T if case == "gpt-oss" else change

    with computing():
        part = builder.feed_forward("model.layers.0", 0)
        gradient = back(part, X, G, Tracing(IDS, 1, on_gradient=record))
    for ours, expected in ((gradient, x.grad), (downs, theirs.experts.down_proj.grad)):
        assert np.linalg.norm(ours - expected.numpy()) < 1e-3 * np.linalg.norm(ours)


def find_experts(part):
    if isinstance(part, Experts):
        return part
    inner = [getattr(part, f.name) for f in fields(part)] if is_dataclass(part) else part
    return (
        next(filter(None, map(find_experts, inner)), None)
        if isinstance(inner, list | tuple)
        else None
    )


def test_gemma_4s_experts_with_their_norm_and_scales_match_finite_differences(tiny):
    part = find_experts(open_runnable(tiny("gemma4-moe")).model.layers[0])
    assert part.input_step
    assert part.scales
    with computing():
        scores = part.router(X.reshape(-1, 256), Run(IDS, 1))
        fixed = replace(part, router=lambda *_: scores)
        gradient, step = back(part, X, G, Tracing(IDS, 1)), 3e-3 * STEP
        change = np.vdot(G, fixed(X + step, Run(IDS, 1)) - fixed(X - step, Run(IDS, 1))) / 2
    assert np.vdot(gradient, step) == pytest.approx(change, rel=1e-2)
