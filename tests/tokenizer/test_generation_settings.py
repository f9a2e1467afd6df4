"""generation_config.json's settings, judged by llama.cpp's samplers and by transformers'."""

import re

import gguf
import numpy as np
import pytest
from tokenizers import AddedToken

import ggtools
from ggtools.formats.header import Header
from ggtools.formats.sampling import DEFAULTS
from ggtools.source.settings import Settings
from ggtools.tokenizer.convert.from_gguf import generation_settings, read_tokenizer
from tests.support import oracles
from tests.support.files import Broken, assert_refused, change_json, cli, gguf_values
from tests.support.tokenizers_ import add_tokens, end_of_generation, save_byte_level

SUPPRESSED = "tokenizer.ggml.suppress_tokens"


def convert_with(folder, out, **settings):
    change_json(folder / "generation_config.json", **settings)
    return " ".join(ggtools.convert(folder, out, "f32", verify=True, force=True).notes)


def complete(model, prompt="a", count=1):
    return oracles.llama_completion(model, prompt, count, "-t", 1, "--no-warmup")


def llamas_settings(model):
    log = complete(model).stderr.decode().partition("sampler params")[2]
    numbers = {name: float(value) for name, value in re.findall(r"(\w+) = (-?[\d.]+)", log)}
    return numbers, re.search("sampler chain: (.*)", log)[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.05},
        {"top_k": 0},
        {"top_k": None, "temperature": 0.3},
    ],
)
def test_llama_cpp_samples_as_transformers_does(sample, out, settings):
    convert_with(sample, out, do_sample=True, **settings)
    model = oracles.load_in_transformers(sample)
    theirs = model._prepare_generation_config(None)[0]
    found, chain = llamas_settings(out)
    assert [found[name] for name in ("temp", "top_k", "top_p", "min_p", "repeat_penalty")] == [
        theirs.temperature,
        theirs.top_k,
        theirs.top_p,
        theirs.min_p or 0,
        theirs.repetition_penalty,
    ]
    if theirs.top_p < 1:
        assert chain.index("temp") < chain.index("top-p") < chain.index("min-p")
        assert found["repeat_last_n"] == model.config.max_position_embeddings
    restored = generation_settings(read_tokenizer(Header(ggtools.open(out)), Settings({}, "")))
    assert restored == {key: getattr(theirs, key) for key in restored}
    assert restored.keys() >= settings.keys() | {"do_sample"}


def test_a_model_without_a_preference_leaves_llama_cpps_defaults(sample, out):
    convert_with(sample, out, eos_token_id=2)
    assert not [key for key in gguf_values(out) if "sampling" in key]
    found, _ = llamas_settings(out)
    shared = found.keys() & DEFAULTS.keys()
    assert len(shared) >= 7
    assert {name: found[name] for name in shared} == {name: DEFAULTS[name] for name in shared}


def test_greedy_text_with_suppressed_tokens_is_the_same_everywhere(sample, out):
    torch = oracles.library("torch")
    free = ggtools.generate(sample, "The", max_tokens=8)
    convert_with(sample, out, do_sample=False, temperature=5.0, suppress_tokens=[free.ids[0], 9999])
    model = oracles.load_in_transformers(sample)
    whole = model.generate(torch.tensor([free.prompt_ids]), max_new_tokens=8)[0].tolist()
    for name in (sample, out):
        result = ggtools.generate(name, "The", max_tokens=8)
        assert [*result.prompt_ids, *result.ids] == whole
    assert result.ids[0] != free.ids[0]
    assert complete(out, "The", 8).stdout.decode(errors="replace").strip() == result.text.strip()


def test_other_suppressed_tokens_are_a_fault_and_absent_settings_a_limit(sample, out):
    convert_with(sample, out, do_sample=True, top_k=7, suppress_tokens=[5, 6])
    file, changed = Broken(out), out.with_name("changed.gguf")
    for ids in ([5], [5, 6, 7]):
        file.keys[SUPPRESSED] = ids, [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]
        (fault,) = ggtools.verify(sample, file.save(changed)).faults
        assert SUPPRESSED in fault
    del file.keys[SUPPRESSED], file.keys["general.sampling.top_k"]
    report = ggtools.verify(sample, file.save(changed))
    assert report.ok
    assert SUPPRESSED in " ".join(report.limits) and "top_k 40 for 7" in " ".join(report.limits)


def test_what_is_assumed_or_lost_is_said(sample, out):
    notes = convert_with(sample, out, temperature=0.5, no_repeat_ngram_size=3, num_beams=1)
    assert "without do_sample" in notes
    assert "no key for no_repeat_ngram_size of" in notes
    assert gguf_values(out)["general.sampling.temp"] == 0.5


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", "hot"), ("top_k", 0.5), ("top_p", -1), ("suppress_tokens", "a")],
)
def test_a_malformed_setting_is_refused(sample, out, key, value):
    change_json(sample / "generation_config.json", do_sample=True, **{key: value})
    assert_refused(cli("convert", sample, out), "generation_config.json", key)


def test_the_eot_token_is_written_unless_stop_tokens_need_its_key(sample, out):
    save_byte_level(sample, size=504)
    add_tokens(sample, *(AddedToken(f"<stop{n}>", special=True) for n in range(3)))
    change_json(sample / "tokenizer_config.json", eot_token="<stop0>")
    convert_with(sample, out, eos_token_id=[505])
    assert gguf_values(out)["tokenizer.ggml.eot_token_id"] == 504
    assert end_of_generation(out) == {0, 2, 504, 505}
    ggtools.export(out, back := out.with_name("back"))
    assert '"eot_token": "<stop0>"' in (back / "tokenizer_config.json").read_text("utf-8")
    convert_with(sample, out, eos_token_id=[505, 506])
    assert end_of_generation(out) == {0, 2, 505, 506}


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            {"prompt": prompt}
            for prompt in (None, b"Hi", [1.5], [True], {3, 4}, [[1, 2]], ["1"], 7)
        ),
        {"max_tokens": None},
        {"max_tokens": 2.5},
        {"top": True},
        {"seed": 0.5},
        {"temperature": None},
        {"chat": "no"},
    ],
    ids=str,
)
def test_generate_refuses_arguments_that_it_would_misread(sample, arguments):
    with pytest.raises(ggtools.GGToolsError, match="must be"):
        ggtools.generate(sample, **{"prompt": "Hi"} | arguments)


def test_generate_takes_ids_from_an_iterator_or_an_array(sample):
    expected = ggtools.generate(sample, [3, 4], max_tokens=2)
    for prompt in (iter([3, 4]), np.array([3, 4], np.uint8)):
        assert ggtools.generate(sample, prompt, max_tokens=2) == expected
