"""Every family's language model, in a sentence-transformers folder."""

import shutil

import numpy as np
import pytest

import ggtools
from tests.embedders.support import TEXTS, add_modules, llama_outputs
from tests.support import oracles
from tests.support.families import CASES

ONE_OF_EACH = {model_type: case for case, (model_type, _) in reversed(CASES.items())}


@pytest.mark.parametrize("case", ONE_OF_EACH.values())
def test_llama_cpp_pools_transformers_last_hidden_state(tiny, tmp_path, case, out):
    folder = shutil.copytree(tiny(case), tmp_path / "model")
    add_modules(folder, "mean_tokens")
    ggtools.convert(folder, out, "f32", verify=True)
    (ids,), (found,) = llama_outputs(out, TEXTS[2:3])
    body = oracles.load_in_transformers(folder).base_model.eval()
    states = body(input_ids=oracles.library("torch").tensor([ids])).last_hidden_state
    expected = states[0].mean(axis=0).detach().numpy()
    np.testing.assert_allclose(found, expected, atol=3e-2 * expected.std())
