"""`check`. llama.cpp judges what loads, and each fix is run as it is printed."""

import re
import shlex
import subprocess

import gguf
import numpy as np
import pytest

import ggtools
from ggtools.chat import ChatTemplate
from ggtools.checks.alone import names
from ggtools.checks.alone.chat import read_chat
from ggtools.checks.alone.values import is_finite
from ggtools.quant.codec import ENCODABLE, decode
from ggtools.quant.layouts import READABLE_LAYOUTS
from ggtools.tensors import select_rows
from tests.support import oracles
from tests.support.files import Broken, assert_refused, cli
from tests.support.places import MINI

TYPES = gguf.GGUFValueType
TEMPLATE = "tokenizer.chat_template"
KEY = "tokenizer.ggml."
EMBEDDING = "token_embd.weight"


def faults(path):
    """But for the perplexity of the sample's random weights."""
    return [each for each in ggtools.check(path).faults if not each.startswith("the perplexity")]


def runs_in_llama_cpp(path):
    flags = ["-p", "a", "-n", "1", "-t", "1", "-c", "64", "-no-cnv"]
    command = [oracles.program("llama-completion"), "-m", str(path), *flags]
    return subprocess.run(command, input=b"", capture_output=True, check=False).returncode == 0


def run_first_fix(path):
    program, *words = shlex.split(ggtools.check(path).fixes[0])
    assert program == "ggtools"
    result = cli(*(MINI if word == "SOURCE" else word for word in words))
    assert result.status == 0, result


def changed(path, change):
    file = Broken(path)
    change(file)
    return file.save(path)


def with_key(key, value, *types):
    return lambda file: file.keys.update({key: (value, list(types) or file.keys[key][1])})


def with_template(text):
    return with_key(TEMPLATE, text)


def with_token(index, text):
    return lambda file: file.keys[KEY + "tokens"][0].__setitem__(index, text)


def with_token_type(index, kind):
    return lambda file: file.keys[KEY + "token_type"][0].__setitem__(index, kind)


def without(key):
    return lambda file: file.keys.pop(key)


def together(*changes):
    return lambda file: [change(file) for change in changes]


def as_architecture(name):
    def change(file):
        file.keys = {re.sub(r"^llama\.", f"{name}.", key): each for key, each in file.keys.items()}
        file.set("general.architecture", name)

    return change


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = tmp_path_factory.mktemp("smol") / "smol.gguf"
    return ggtools.convert(folder, path, "q8_0").files[0].path


def test_a_real_model_passes_until_its_query_and_key_rows_are_misplaced(smol, tmp_path):
    result = cli("check", smol)
    assert result.status == 0
    assert "no fault found in this language model" in result.out
    assert "unchecked" not in result.out

    model = ggtools.open(smol)
    halves = [*range(0, 64, 2), *range(1, 64, 2)]  # As transformers has them.
    tensors = {
        name: select_rows(each, 64, halves) if re.search(r"attn_[qk]\.", name) else each
        for name, each in model.tensors.items()
    }
    ggtools.save(tmp_path / "misplaced.gguf", tensors, model.metadata)
    (fault,) = ggtools.check(tmp_path / "misplaced.gguf").faults
    assert "has just read" in fault


def test_random_weights_have_the_perplexity_of_a_broken_model(model):
    assert runs_in_llama_cpp(model)
    result = cli("check", model, "--json")
    assert (result.status, result.json["ok"]) == (1, False)
    assert result.json["perplexity"] > 512
    (fault,) = result.json["faults"]
    assert "broken or untrained" in fault


UNLOADABLE = {
    "block_count is missing": without("llama.block_count"),
    "demands UINT32": with_key("llama.context_length", 512, TYPES.INT32),
    "demands FLOAT32": with_key("llama.rope.freq_base", 5e5, TYPES.FLOAT64),
    "general.file_type is INT32": with_key("general.file_type", 15, TYPES.INT32),
    "does not use blk.1": with_key("llama.block_count", 1),
    "the keys call for": with_key("llama.attention.head_count_kv", 8),
    "no architecture 'llamma'": as_architecture("llamma"),
    "a pre-tokenizer that it does not know": with_key(KEY + "pre", "invented"),
    "a tokenizer that it does not know": with_key(KEY + "model", "invented"),
    "merges is missing": without(KEY + "merges"),
    "a token twice": with_token(4, "!"),
    "Phi-3's tokens": with_key("general.name", "phi3 tuned"),
    "nests arrays": with_key("nested", [[1], [2]], TYPES.ARRAY),
}


@pytest.mark.parametrize("words", UNLOADABLE)
def test_what_stops_llama_cpp_is_found_and_mended(model, words):
    changed(model, UNLOADABLE[words])
    assert not runs_in_llama_cpp(model)
    assert "would not load" in (fault := faults(model)[0])
    assert words in fault
    run_first_fix(model)
    assert faults(model) == []
    assert runs_in_llama_cpp(model)


def test_missing_tensors_and_parts_are_faults(model):
    parts = ggtools.split(model, model.with_name("part.gguf"), "400kB").paths
    assert faults(parts[0]) == []
    assert "first part" in ggtools.check(parts[1]).notes[0]
    parts[1].unlink()
    short = model.with_name("short.gguf")
    short.write_bytes(model.read_bytes()[:-100])
    changed(model, lambda file: file.tensors.pop("blk.1.ffn_up.weight"))
    for path, words in ((parts[0], parts[1].name), (short, "truncated"), (model, "ffn_up")):
        assert not runs_in_llama_cpp(path)
        result = cli("check", path)
        assert result.status == 1
        assert words in result.out
        assert "ggtools convert SOURCE" in result.out


def test_what_is_no_gguf_file_is_bad_input(tmp_path):
    assert_refused(cli("check", MINI), "not a GGUF file")
    assert_refused(cli("check", MINI / "model.safetensors"), "not a GGUF file")
    assert_refused(cli("check", tmp_path / "absent.gguf"), "absent.gguf")


TURNS = "{% for m in messages %}<|im_start|>{{ m.content }}END{% endfor %}"
CHATML = TURNS.replace("END", "<|im_end|>")
ADDS_BOS = with_key(KEY + "add_bos_token", True)
SPOILT = {
    "pre is missing": without(KEY + "pre"),
    "not valid Jinja": with_template("{% for m in messages %}"),
    "is not text": with_key(TEMPLATE, 1, TYPES.UINT32),
    "template failed": with_template("{{ messages[0].text.strip() }}"),
    "leaves the messages out": with_template("llama3"),
    "no token for the chat template's <|eot_id|>": with_template(CHATML + "<|eot_id|>"),
    "breaks the chat template's <|im_start|>": with_token_type(1, 1),
    "ends a reply with '<|im_start|>' (1)": with_template(TURNS.replace("END", "")),
    "writes it twice": with_template("{{ bos_token * 2 }}" + CHATML),
    "llama.cpp adds one": together(ADDS_BOS, with_template(" {{ bos_token }}" + CHATML)),
    "stops at the ordinary token ')' (11)": without(KEY + "eos_token_id"),
    "starts every text with": together(ADDS_BOS, with_key(KEY + "bos_token_id", 9999)),
    "ends every prompt": with_key(KEY + "add_eos_token", True),
}


@pytest.mark.parametrize("words", SPOILT)
def test_what_spoils_a_file_that_loads_is_found_and_mended(model, words):
    changed(model, SPOILT[words])
    (fault,) = faults(model)
    assert words in fault
    run_first_fix(model)
    assert faults(model) == []


def test_llama_cpp_too_breaks_up_a_marker_of_the_wrong_type(model):
    assert oracles.llama_ids(model, "<|im_start|>") == [1]
    assert len(oracles.llama_ids(changed(model, with_token_type(1, 1)), "<|im_start|>")) > 1


HARMLESS = {
    "base model": without(TEMPLATE),
    "llama.cpp's own chatml": with_template("chatml"),
    "a BOS that llama.cpp drops": together(ADDS_BOS, with_template("{{ bos_token }}" + CHATML)),
    "zephyr": with_template(
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
    ),
    "typed content": with_template(CHATML.replace("m.content", "m.content[0].text")),
    "no padding token": with_key(KEY + "padding_token_id", 2**32 - 1, TYPES.UINT32),
    "a rarer splitting": with_key(KEY + "pre", "deepseek-coder"),
    "scales": lambda file: file.tensors.update(
        {"blk.0.attn_q.scale": (np.ones(1, np.float32), gguf.GGMLQuantizationType.F32)}
    ),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_does_no_harm_passes(model, case):
    assert faults(changed(model, HARMLESS[case])) == []
    assert "would not load" not in "".join(ggtools.dump(model).warnings)
    assert runs_in_llama_cpp(model)


def test_a_command_quotes_the_files_name_and_text(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    changed(model, with_key("general.name", 7, TYPES.UINT32))
    path = model.rename("-it's $(a) file.gguf")
    assert shlex.split(ggtools.check(path).fixes[0])[2].endswith(path.name)
    run_first_fix(path)
    assert ggtools.read_key(path, "general.name") == "7"

    changed(path, as_architecture("\x1b[2J; rm x"))
    result = cli("check", "--", path)
    assert "\x1b" not in result.out
    assert "rm x" not in "".join(ggtools.check(path).fixes)


def test_an_architecture_that_we_do_not_run_is_checked_as_far_as_it_can_be(model):
    changed(model, as_architecture("xverse"))
    changed(model, lambda file: file.tensors.update({"output.weight": file.tensors[EMBEDDING]}))
    assert runs_in_llama_cpp(model)
    checkup = ggtools.check(model)
    assert (checkup.ok, checkup.perplexity) == (True, None)
    assert "does not run xverse" in checkup.unchecked[0]
    assert {"the chat template", "finite weights"} <= set(checkup.passed)

    changed(model, lambda file: file.alter(EMBEDDING, lambda rows: rows[:500]))
    assert "500 rows for 512 tokens" in faults(model)[0]
    assert not runs_in_llama_cpp(model)
    assert "context_length" in faults(changed(model, without("xverse.context_length")))[0]


def test_nan_is_found_in_a_row_that_no_text_reaches(model):
    changed(model, lambda file: file.alter(EMBEDDING, lambda rows: rows[-1].fill(0xFF)))
    checkup = ggtools.check(model)
    assert checkup.faults == (f"NaN or Inf is in {EMBEDDING}",)
    assert checkup.fixes == ("ggtools convert SOURCE model-new.gguf --quant q4_k_m",)


def test_the_zeros_of_a_stopped_download_are_a_fault(model):
    data = model.read_bytes()
    model.write_bytes(data[:-300_000] + bytes(300_000))
    assert "stopped download" in faults(model)[0]


@pytest.mark.parametrize("dtype", sorted({*ENCODABLE, *READABLE_LAYOUTS}, key=str), ids=str)
def test_the_scan_of_scales_agrees_with_decoding(dtype):
    count = dtype.block * (1 if dtype.quantized else 8)
    blocks = np.random.default_rng(0).integers(0, 256, (600, dtype.nbytes(count)), np.uint8)
    with np.errstate(all="ignore"):
        reference = oracles.dequantize if dtype.name in gguf.quants.__dict__ else decode
        expected = np.isfinite(reference(blocks, dtype)).all(axis=1).tolist()
        assert [is_finite(row[None], dtype) for row in blocks] == expected
    assert set(expected) == {True, False}


def test_an_adapter_needs_both_halves_of_each_update(tmp_path):
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    name = "blk.0.attn_q.weight.lora_"
    halves = {name + "a": np.ones((4, 256), "f4"), name + "b": np.zeros((256, 4), "f4")}
    ggtools.save(path := tmp_path / "lora.gguf", halves, keys)
    checkup = ggtools.check(path)
    assert (checkup.ok, checkup.kind) == (True, "adapter")
    assert "incomplete" in faults(changed(path, lambda file: file.tensors.pop(name + "b")))[0]


def test_llama_cpps_vocabularies_and_templates_pass():
    models = oracles.llama_cpp_source() / "models"
    for name in ("bert-bge", "gpt-neox", "llama-spm", "phi-3", "deepseek-coder"):
        checkup = ggtools.check(models / f"ggml-vocab-{name}.gguf")
        assert (checkup.kind, checkup.faults) == ("vocabulary", ())
    for name in ("Hermes-2-Pro", "firefunction", "Mistral-Nemo", "gpt-oss", "gemma-4", "Qwen3.5"):
        text = min((models / "templates").glob(f"*{name}*")).read_text("utf-8")
        assert read_chat(ChatTemplate(text, "<s>", "</s>")).after_reply


def test_the_known_names_are_llama_cpps():
    source = oracles.llama_cpp_source() / "src"
    listed = re.findall(r'LLM_ARCH_\w+, +"([\w-]+)" *}', (source / "llama-arch.cpp").read_text())
    assert set(listed) == names.ARCHITECTURES
    text = (source / "llama-vocab.cpp").read_text("utf-8")
    assert set(re.findall(r'tokenizer_model == "(\w+)"', text)) == names.TOKENIZER_MODELS
