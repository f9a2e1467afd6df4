"""No argument of a public function is silently misread."""

import pickle

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import ggtools
from ggtools.patterns import matching
from tests.support.files import cli, gguf_values, read_gguf
from tests.support.places import MINI

T = gguf.GGUFValueType
VALUES = {
    "general.architecture": ("llama", "llama", [T.STRING]),
    "general.tags": (["a", "b"], ["a", "b"], [T.ARRAY, T.STRING]),
    "llama.rope.freq_base": (10000, 10000, [T.FLOAT32]),
    "count": (3, 3, [T.UINT32]),
    "ratio": (0.5, 0.5, [T.FLOAT32]),
    "flag": (True, True, [T.BOOL]),
    "pair": ((1, -2), [1, -2], [T.ARRAY, T.INT32]),
    "byte": (np.uint8(3), 3, [T.UINT8]),
    "wide": (np.float64(0.1), 0.1, [T.FLOAT64]),
    "swapped": (np.array([1, 2], ">i2"), [1, 2], [T.ARRAY, T.INT16]),
    "words": (np.array(["x", "yz"]), ["x", "yz"], [T.ARRAY, T.STRING]),
}


@pytest.mark.parametrize("function", ["save", "edit"])
def test_pythons_and_numpys_values_reach_the_file(out, function):
    given = {key: value for key, (value, _, _) in VALUES.items()}
    if function == "save":
        ggtools.save(out, {"w": [1.0]}, given)
    else:
        ggtools.save(out, {"w": [1.0]}, {"general.architecture": "llama"})
        ggtools.edit(out, set=given, in_place=True)
    assert read_gguf(out)[0] == {key: (value, types) for key, (_, value, types) in VALUES.items()}


@pytest.mark.parametrize(
    "value", [None, b"x", {"a": 1}, ["1", 2], np.ones((2, 2)), np.float16(1), iter([1])]
)
def test_a_value_that_gguf_cannot_hold_is_refused(out, value):
    with pytest.raises(ggtools.GGToolsError, match="the_key"):
        ggtools.save(out, {}, {"the_key": value})
    ggtools.save(out, {"w": [1.0]})
    with pytest.raises(ggtools.GGToolsError, match="the_key"):
        ggtools.edit(out, set={"the_key": value}, in_place=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda out: ggtools.save(out, {"w": [1.0]}, types={"x": "f16"}), "not being saved: x"),
        (lambda out: ggtools.save(out, {"w": [1j]}), "real numbers"),
        (lambda out: ggtools.save(out, {"w": ["1"]}), "real numbers"),
        (lambda out: ggtools.save(out, {"w": [[1], [1, 2]]}), "real numbers"),
        (lambda out: ggtools.save(out, {"w": [2**24 + 1]}), "would round"),
        (lambda out: ggtools.save(out, {"w": []}), "cannot hold"),
        (lambda out: ggtools.save(out, {"": [1.0]}), "empty"),
        (lambda out: ggtools.save(out, [("w", [1.0])]), "mapping"),
        (lambda out: ggtools.convert(MINI, out, iter([])), "names no type"),
        (lambda out: ggtools.convert(MINI, out, ""), "quant cannot be empty"),
        (lambda out: ggtools.convert(MINI, out, "q4_k", imatrix=""), "imatrix cannot be empty"),
        (lambda out: ggtools.convert(MINI, out, tokenizer=None), "True or False"),
        (lambda out: ggtools.convert(MINI, out, force="no"), "True or False"),
        (lambda out: ggtools.convert(MINI, out, bits=True), "a number"),
        (lambda out: ggtools.convert(MINI, out, calibrate=True), "a string"),
        (lambda out: ggtools.convert(MINI, out, tensor_types=["a=b"]), "mapping"),
        (lambda out: ggtools.convert(MINI, out, progress=True), "a function"),
        (lambda out: ggtools.convert(MINI, 1), "output must be"),
        (lambda out: ggtools.convert(MINI, f"{out}\0"), "NUL"),
        (lambda out: ggtools.export(out, out.parent, np.float16), "dtype must be"),
        (lambda out: ggtools.modelfile(out, force="no"), "True or False"),
        (lambda out: ggtools.modelfile(out, f"{out}/"), "names a folder"),
        (lambda out: ggtools.generate(MINI, "a", on_text=True), "a function"),
        (lambda out: ggtools.dump(0), "source must be"),
        (lambda out: ggtools.size(MINI, 0.5), "whole number"),
        (lambda out: ggtools.read(MINI, "w"), "a Checkpoint"),
        (lambda out: ggtools.read(ggtools.open(MINI), "model.norm.weight", 0), "a slice"),
    ],
)
def test_an_argument_that_would_be_misread_is_refused(out, call, words):
    with pytest.raises(ggtools.GGToolsError, match=words):
        call(out)
    assert not list(out.parent.iterdir())


def test_iterators_lone_strings_and_numpys_numbers_mean_what_they_say(out):
    pattern = out.with_name("{quant}.gguf")
    files = ggtools.convert(MINI, pattern, iter(["f16", "q8_0"]), threads=np.int64(1)).files
    assert [file.quant for file in files] == ["f16", "q8_0"]
    ggtools.edit(files[0].path, out, remove=iter(["general.name"]))
    ggtools.edit(out, remove="general.type", in_place=True)
    assert not gguf_values(out).keys() & {"general.name", "general.type"}
    ggtools.save(empty := out.with_name("empty.safetensors"), {"w": np.empty((2, 0))})
    assert load_file(empty)["w"].shape == (2, 0)


def test_errors_can_be_pickled(out):
    ggtools.convert(MINI, out)
    ggtools.edit(out, set={"llama.rope.freq_base": 10}, in_place=True)
    error = ggtools.VerificationError(ggtools.verify(MINI, out))
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), str(error))
    assert copy.report.faults == error.report.faults


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("blk.1.*", [1]),
        ("blk.[12].*", [1, 2]),
        ("*.1.ffn_up*", [1]),
        ("blk.1?.*", [10, 11]),
        (r"blk\.1\..*", [1]),
        (r"blk\.(1|11)\.", [1, 11]),
        ("ffn_.*", [1, 2, 10, 11]),
        ("[", []),
    ],
)
def test_a_glob_is_not_read_as_a_regular_expression(pattern, layers):
    names = (f"blk.{layer}.ffn_up.weight" for layer in (1, 2, 10, 11))
    assert matching(pattern, names) == [f"blk.{layer}.ffn_up.weight" for layer in layers]


def test_results_show_as_short_tables_with_the_commands_figures(out):
    result = ggtools.convert(MINI, out.with_name("{quant}.gguf"), ["q8_0", "q4_k_m"])
    fine, coarse = (file.path for file in result.files)
    heads, *rows = repr(result).splitlines()[:3]
    assert heads.split()[:3] == ["file", "quant", "size"]
    assert [row.split()[:2] for row in rows] == [[str(fine), "q8_0"], [str(coarse), "q4_k_m"]]

    assert repr(ggtools.verify(MINI, coarse)) == cli("verify", MINI, coarse).out.rstrip()
    assert repr(ggtools.rank(MINI, [fine, coarse])) in cli("verify", MINI, fine, coarse).out
    shown = {
        "different: 5 tensors are identical": ggtools.diff(fine, coarse),
        f"{ggtools.open(fine).parameters:,} parameters": ggtools.size(MINI),
        "Q8_0": ggtools.dump(fine),
        "gguf": ggtools.open(fine),
        "Q4_K": result.files[1],
        "found in this language model": ggtools.check(fine),
        "2 tokens": ggtools.generate(fine, "a", max_tokens=2),
        f"wrote {out}": ggtools.edit(fine, out, set={"general.architecture": "x\x1b[2J\n"}),
        r"x\x1b[2J\n": ggtools.dump(out),
        "DIFFERS": ggtools.rank(
            MINI, ggtools.edit(fine, out, set={"llama.rope.freq_base": 9}, force=True).paths
        ),
        "faithful": ggtools.repair(fine, out, source=MINI, force=True),
    }
    for words, each in shown.items():
        assert words in repr(each)
        assert len(repr(each).splitlines()) < 20
