"""Our forward pass on a text, and how close to an oracle's it must be."""

import numpy as np
import pytest

from ggtools.checks.runs import FileRun
from ggtools.model.run import Run, computing
from ggtools.runnable import open_runnable
from tests.support import oracles
from tests.support.families import USES_GELU

TEXT = (
    "The river rises in 1066, and they'll say: def f(x): return x * 2. "
    "It is not the end of it, 你好!"
)


def our_logits(model, ids, run=None):
    network = open_runnable(model).model
    run = run or Run(np.array([ids]), 2)
    with computing():
        return network.logits(network.hidden(run), run)[0]


def assert_close(got, expected, deviations):
    assert abs(got - expected).max() <= deviations * expected.std()


def assert_runs_as_in_llama_cpp(quantized, case):
    """Exactly, on llama.cpp's decoding of it. Its own kernels add only what 8-bit inputs do."""
    ids, exact = oracles.llama_logits(oracles.decoded_by_llama_cpp(quantized), TEXT)
    assert_close(our_logits(quantized, ids), exact, 2e-2 if case.startswith(USES_GELU) else 1e-3)
    if not any("Q" in name or "FP4" in name for name in oracles.tensor_types(quantized).values()):
        return
    ours = our_logits(quantized, ids, FileRun(np.array([ids]), 2, on_cpu=range(len(ids))))
    theirs = oracles.llama_logits(quantized, TEXT)[1]
    errors = [np.median(np.linalg.norm(each - exact, axis=1)) for each in (ours, theirs)]
    assert errors[0] == pytest.approx(errors[1], rel=0.25)


def assert_noted_if_recent(notes, file):
    """b9222 gets the file right, unless a note says that it is too old; and then it does not."""
    older = oracles.older_program("llama-results")
    try:
        ids, logits = oracles.llama_logits(file, TEXT, results=older)
        assert_close(logits, our_logits(file, ids), 2e-2)
    except AssertionError:
        assert any("newer than b9222" in note for note in notes)
    else:
        assert not any("newer than b9222" in note for note in notes)
