"""A short, seeded run of tests/fuzz.py, and the same idea for a model's JSON files."""

import contextlib
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggtools
from tests.fuzz import fuzz


@pytest.mark.parametrize("kind", ["gguf", "safetensors", "imatrix"])
def test_parsers_raise_only_our_error(kind, tmp_path):
    fuzz(kind, tmp_path, 400)


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    [None],
    [[1]],
    {},
    {"a": 1},
]
EXTRA_KEYS = {
    "config.json": [
        "head_dim",
        "rope_scaling",
        "rope_parameters",
        "quantization_config",
        "text_config",
        "sliding_window",
        "layer_types",
        "hidden_act",
        "partial_rotary_factor",
        "per_layer_config",
    ],
    "tokenizer_config.json": [
        "added_tokens_decoder",
        "additional_special_tokens",
        "add_bos_token",
        "unk_token",
    ],
    "tokenizer.json": [],
}


def places(value, path=()):
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, item in list(items)[: 3 if len(value if items else ()) > 50 else None]:
        yield (*path, key)
        yield from places(item, (*path, key))


@pytest.mark.parametrize("name", EXTRA_KEYS)
def test_any_value_in_a_json_file_converts_or_is_refused(sample, out, name):
    good = json.loads((sample / name).read_text("utf-8"))

    @settings(max_examples=300)
    @given(
        st.sampled_from([*places(good), *((key,) for key in EXTRA_KEYS[name])]),
        st.sampled_from(ODD_VALUES),
    )
    def run(path, value):
        holder = changed = copy.deepcopy(good)
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        (sample / name).write_text(json.dumps(changed))
        with contextlib.suppress(ggtools.GGToolsError):
            assert ggtools.convert(sample, out, dry_run=True).files[0].size > 2e6

    run()
