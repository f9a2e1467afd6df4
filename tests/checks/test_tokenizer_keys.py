"""Every tokenizer key and spelling in llama.cpp's source: what changes llama.cpp fails verify."""

import re

import gguf
import pytest
from tokenizers import AddedToken

import ggtools
from ggtools.checks.tokens import HARD_TEXTS, TokenCheck
from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.key_types import demanded_type
from ggtools.runnable import open_runnable
from ggtools.tokenizer.runtime import RuntimeTokenizer
from tests.support import oracles
from tests.support.files import Broken, change_json
from tests.support.tokenizers_ import (
    add_tokens,
    end_of_generation,
    ids_and_stops,
    save_byte_level,
    save_sentencepiece,
)

PREFIX = "tokenizer.ggml."
TYPES = gguf.GGUFValueType
TEXT = "<marker>".join(["Hello", *HARD_TEXTS]) + "<think> x"
MARKER, THINK, PLAIN = 504, 505, 300
VALUES = [
    (True, [TYPES.BOOL]),
    (False, [TYPES.BOOL]),
    (MARKER, [TYPES.UINT32]),
    ("first", [TYPES.STRING]),
    ("always", [TYPES.STRING]),
    ([PLAIN], [TYPES.ARRAY, TYPES.INT32]),
]


def llama_source(name):
    return (oracles.llama_cpp_source() / name).read_text("utf-8")


def llama_keys(start):
    return re.findall(rf'LLM_KV_\w+, +"({start}[^"]+)"', llama_source("src/llama-arch.cpp"))


def runtime(path):
    return RuntimeTokenizer(Header(ggtools.open(path)))


@pytest.fixture(params=["gpt2", "llama"])
def pair(request, sample, out):
    """A source with a special and a plain added token, and its file."""
    if request.param == "gpt2":
        save_byte_level(sample, size=504)
    else:
        save_sentencepiece(sample, size=504, with_json=True)
    add_tokens(
        sample, AddedToken("<marker>", special=True), AddedToken("<think>", normalized=False)
    )
    ggtools.convert(sample, out, "q8_0")
    return sample, out


def test_any_key_that_changes_llama_cpp_is_a_fault(pair):
    source, out = pair
    encoder = open_runnable(source).tokenizer
    good, file, changed = ids_and_stops(out, TEXT), Broken(out), out.with_name("changed.gguf")
    original, keys = file.keys, llama_keys(r"tokenizer\.")
    assert good and len(keys) > 40
    missed, caught = [], set()
    for key in keys:
        for value in VALUES:
            file.keys = original | {key: value}
            theirs = ids_and_stops(file.save(changed), TEXT)
            try:
                findings = TokenCheck(encoder, runtime(changed)).findings(None)
                loads, fails = True, any(each.is_fault for each in findings)
            except ggtools.GGToolsError as error:
                loads, fails = not isinstance(error, UnloadableError), True
            if (theirs != good and not fails) or (theirs and not loads and "template" not in key):
                missed.append((key, value[0]))
            if theirs and theirs != good:
                caught.add(key.removeprefix(PREFIX))
            if theirs is None and demanded_type(key, "llama") is None:
                missed.append((key, "edit does not know its type"))
    assert not missed
    assert {"eos_token_id", "eom_token_id", "fim_sep_token_id", "add_bos_token"} <= caught


@pytest.mark.parametrize(
    ("index", "kind"), [(MARKER, 1), (MARKER, 5), (THINK, 3), (THINK, 1), (PLAIN, 3), (PLAIN, 0)]
)
def test_a_changed_token_type_is_a_fault(pair, index, kind):
    source, out = pair
    file = Broken(out)
    file.set(PREFIX + "token_type", lambda types: [*types[:index], kind, *types[index + 1 :]])
    faults = ggtools.verify(source, file.save(out.with_name("changed.gguf"))).faults
    assert any("token_type differs" in fault and f"({index})" in fault for fault in faults)


@pytest.mark.parametrize("index", [0, 1])
def test_another_special_token_as_eos_is_a_fault(sample, out, index):
    ggtools.convert(sample, out)
    file = Broken(out)
    file.set(PREFIX + "eos_token_id", index)
    (fault,) = ggtools.verify(sample, file.save(out.with_name("changed.gguf"))).faults
    assert "eos_token_id" in fault


def test_every_spelling_means_to_us_what_it_does_to_llama_cpp(sample, out):
    code = llama_source("src/llama-vocab.cpp")
    spellings = set(re.findall(r't\.first == "([^"]+)"', code)) - {"<|endoftext|>", "<|im_end|>"}
    assert len(spellings) > 60
    save_byte_level(sample, size=504)
    ggtools.convert(sample, out, "q8_0")
    file = Broken(out)
    tokens = file.keys[PREFIX + "tokens"][0]
    groups = [[text] for text in sorted(spellings)]
    groups += [["<|end|>", "<|return|>", "<|call|>"], ["<|end|>", "<|calls|>", "<|flush|>"]]
    groups += [["</s>", "<|tool_response>"]]
    for group in groups:
        file.set(PREFIX + "tokens", tokens[: -len(group)] + group)
        ours = runtime(path := file.save(out.with_name("changed.gguf")))
        assert ours.stops == end_of_generation(path), group
        assert ours.encode(text := "a".join(group)) == oracles.llama_ids(path, text), group


def test_an_ordinary_token_spelled_like_a_stop_is_a_limit(sample, out, tmp_path):
    save_byte_level(sample, "qwen2", size=504)
    change_json(sample / "tokenizer.json", lambda t: t["model"]["vocab"].update({"</s>": 504}))
    ggtools.convert(sample, out)
    (text := tmp_path / "text.txt").write_text("a <s>struck</s> word")
    report = ggtools.verify(sample, out, text=text)
    assert report.ok
    assert "for its spelling" in " ".join(report.limits)


def test_every_sampling_key_is_reported_when_it_departs(sample, out):
    ggtools.convert(sample, out)
    file, keys = Broken(out), llama_keys(r"general\.sampling\.")
    assert len(keys) >= 12
    assert "sampling" not in " ".join(ggtools.verify(sample, out).limits)
    file.keys |= dict.fromkeys(keys, ("2", [TYPES.STRING]))
    report = ggtools.verify(sample, file.save(out.with_name("changed.gguf")))
    (line,) = (limit for limit in report.limits if "sampling" in limit)
    assert report.ok
    assert [key for key in keys if f" {key.rpartition('.')[2]} " not in line] == []
