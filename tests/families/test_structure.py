"""What keeps a family in one folder, and the facts that are stated once."""

import ast
import re
import subprocess
import sys

import numpy as np
import pytest

import ggtools
from ggtools import families
from ggtools.families.common.convert import Converter, blueprint_of
from ggtools.families.common.rules import Axis
from ggtools.families.common.runtime import Graph
from ggtools.families.common.source import Decoder
from ggtools.families.loading import config_classes, model_types, parse_config, read_config
from ggtools.formats.header import type_name
from ggtools.formats.key_types import MODEL_KEYS
from ggtools.source.loading import open_folder
from ggtools.tensors import InMemory
from tests.embedders.support import SETTINGS as EMBEDDERS
from tests.support import oracles
from tests.support.families import CASES
from tests.support.logits import TEXT, assert_close, our_logits
from tests.support.places import MINI, ROOT
from tests.vision.support import CASES as VISION_CASES

# llama.cpp names kinds of tokenizer after families: "llama", "gpt2", "gemma4".
ABOUT_TOKENIZERS = ("tokenizer/", "formats/tokens.py", "checks/token")
# Ollama has rules of its own for some architectures, even ones that we do not convert.
ABOUT_OLLAMA = ("formats/ollama/prompting.py", "formats/ollama/renderers.py")
UNLIKE_THEIR_LINEAGE = ("idefics3", "llava", "kimi_k2", "kimi_k25", "glm4_moe_lite")


def names_in(source):
    """Identifiers, and the words of strings that are short enough to be tested for."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from [] if " " in node.value else re.split(r"[|.()^$]", node.value)
        for attribute in ("id", "attr", "name"):
            if isinstance(name := getattr(node, attribute, None), str):
                yield name


def family_names_in(source):
    architectures = [each.architecture for each in families.registered("runtime", Graph)]
    known = {*model_types(), *architectures, *families.lineages()}
    return known & {name.lower() for name in names_in(source)}


def test_no_shared_file_names_a_family():
    assert family_names_in('if kind.startswith("qwen"): Gemma3()') == {"qwen", "gemma3"}
    own = tuple(f"families/{lineage}/" for lineage in families.lineages())
    for path in (ROOT / "ggtools").rglob("*.py"):
        name = path.relative_to(ROOT / "ggtools").as_posix()
        if not name.startswith((*own, *ABOUT_TOKENIZERS, *ABOUT_OLLAMA)):
            assert not family_names_in(path.read_text("utf-8")), name


def test_every_family_has_its_statements_a_case_and_a_row_in_the_manual():
    types = sorted(config_classes())
    converters = list(families.registered("convert", Converter))
    assert sorted(each.model_type for each in converters) == types
    assert sorted(each.model_type for each in families.registered("source", Decoder)) == types
    graphs = [each.architecture for each in families.registered("runtime", Graph)]
    variants = [variant for each in converters for variant in each.variants()]
    assert sorted(graphs) == sorted({each.architecture for each in converters + variants})
    seeing = {case.text["model_type"] for case in VISION_CASES.values()}
    assert {model_type for model_type, _ in CASES.values()} | seeing | set(EMBEDDERS) == set(
        types
    ) - {"kimi_k2"}
    manual = (ROOT / "docs" / "models.md").read_text("utf-8")
    assert all(f"`{name.removesuffix('_text')}`" in manual for name in types)


def test_each_name_is_sought_first_in_its_own_lineage():
    for statement in ("config", "runtime"):
        for each in families.registered(statement, object):
            name = getattr(each, "model_type", None) or each.architecture
            if name in UNLIKE_THEIR_LINEAGE:
                continue
            assert next(families.registered(statement, object, name)).__module__ == each.__module__


@pytest.mark.parametrize(("quant", "calibrates"), [("q8_0", False), ("q4_k", True)])
def test_a_conversion_imports_one_lineage_and_only_what_it_runs(out, quant, calibrates):
    script = "import sys, ggtools; ggtools.convert(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, MINI, out, quant]
    modules = subprocess.check_output(command, text=True).split()
    assert [n for n in families.lineages() if f"ggtools.families.{n}" in modules] == ["llama"]
    assert ("ggtools.model.network" in modules) == calibrates


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("attention.causal", False, "BOOL"),
        ("rope.freq_base", 10000, "FLOAT32"),
        ("attention.head_count_kv", 2, "UINT32"),
        ("attention.head_count_kv", [2, 1], "[INT32]"),
        ("attention.sliding_window_pattern", [True, False], "[BOOL]"),
    ],
)
def test_a_key_is_written_in_its_own_type_whatever_the_values(key, value, kind):
    blueprint = blueprint_of(parse_config({"model_type": "llama"}), has_head=True)
    blueprint.set_key(key, value)
    assert type_name(blueprint.keys[f"llama.{key}"]) == kind


def test_every_key_with_a_type_is_one_of_llama_cpps():
    source = (oracles.llama_cpp_source() / "src" / "llama-arch.cpp").read_text("utf-8")
    assert not [key for key in MODEL_KEYS if f'{key}"' not in source]


@pytest.mark.parametrize("case", ["llama", "qwen3.5", "gpt2"])
def test_a_transform_moves_the_axis_that_it_names(tiny, case):
    """So it can be applied to one factor of a product, as of an adapter."""
    random = np.random.default_rng(0)
    rules = blueprint_of(read_config(open_folder(tiny(case))), has_head=False).rules
    matrices = [rule for rule in rules if len(rule.stored_shape or rule.shape) == 2]
    assert {rule.transform.axis for rule in matrices} > {Axis.NONE}
    for rule in matrices:
        rows, columns = rule.stored_shape or rule.shape
        b = random.integers(9, size=(rows, 2))
        a = random.integers(9, size=(2, columns))

        def moved(values, rule=rule):
            return rule.transform.forward(InMemory.of(values)).array()

        expected = {
            Axis.NONE: lambda b, a: b @ a,
            Axis.ROWS: lambda b, a: moved(b) @ a,
            Axis.COLUMNS: lambda b, a: b @ moved(a),
            Axis.BOTH: lambda b, a: a.T @ b.T,
        }[rule.transform.axis]
        np.testing.assert_array_equal(moved(b @ a), expected(b, a), rule.target)


@pytest.mark.parametrize("case", ["llama", "gemma3", "gemma4"])
def test_attention_that_is_not_causal_runs_as_in_llama_cpp(tiny, case, out):
    ggtools.convert(tiny(case), out, "f32")
    causal = oracles.llama_logits(out, TEXT)[1]
    model = ggtools.open(out)
    changed = out.with_name("changed.gguf")
    ggtools.save(changed, model.tensors, model.metadata | {f"{case}.attention.causal": False})
    ids, logits = oracles.llama_logits(changed, TEXT)
    assert abs(logits - causal).max() > causal.std()
    assert_close(our_logits(changed, ids), logits, 2e-2)
    assert "attention.causal" in ggtools.verify(tiny(case), changed).faults[0]
