"""Tokenizers, judged by llama-tokenize and by the source's own library."""

import ast
import json
import re
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer

import ggtools
from ggtools.chat import turns
from ggtools.families.loading import read_config
from ggtools.formats.locate import locate
from ggtools.tokenizer.source import SourceEncoder, read_tokenizer
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli
from tests.support.tokenizers_ import (
    CHATML,
    LLAMA3,
    SPLITS,
    add_tokens,
    end_of_generation,
    save_byte_level,
    save_sentencepiece,
    source_ids,
)
from tests.tokenizer.support import HARD, PREFIX, assert_ids, auto_tokenizer, converted


def shown(notes):
    """The text on which the first such note says that ids differ."""
    return ast.literal_eval(re.search(r"""The ids differ on ('.*?'|".*?")""", notes)[1])


@pytest.fixture
def roomy(sample):
    """The sample, with eight embedding rows to spare."""
    save_byte_level(sample, size=504)
    return sample


def test_ignore_merges_is_refused_only_where_it_matters(roomy, out):
    save_byte_level(roomy, "qwen2", size=504)
    change_json(roomy / "tokenizer.json", lambda t: t["model"].update(ignore_merges=True))
    assert converted(roomy, out)[0]["pre"] == "qwen2"
    change_json(roomy / "tokenizer.json", lambda t: t["model"]["vocab"].update(zebra=504))
    assert_refused(cli("convert", roomy, out, "--force"), "ignore_merges", "zebra")


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("files", ["model", "json", "both"])
def test_sentencepiece_from_either_file(sample, out, files, prefix):
    (sample / "tokenizer.json").unlink()
    processor = save_sentencepiece(
        sample, prefix=prefix, with_model=files != "json", with_json=files != "model"
    )
    keys, notes = converted(sample, out)
    assert (keys["model"], keys["add_space_prefix"], keys["add_bos_token"]) == (
        "llama",
        prefix,
        True,
    )
    assert "differently" not in notes
    assert_ids(out, HARD, processor.encode(HARD) if files == "model" else source_ids(sample, HARD))
    assert oracles.llama_ids(out, "a</s>b", bos=True) == [
        1,
        *processor.encode("a"),
        2,
        *processor.encode("b"),
    ]


def test_merges_as_strings_or_in_merges_txt_give_the_same_keys(sample, out):
    expected, _ = converted(sample, out)
    model = json.loads((sample / "tokenizer.json").read_text("utf-8"))["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    change_json(sample / "tokenizer.json", lambda t: t["model"].update(merges=merges))
    assert converted(sample, out)[0] == expected

    (sample / "tokenizer.json").unlink()
    (sample / "vocab.json").write_text(json.dumps(model["vocab"]))
    (sample / "merges.txt").write_bytes("\r\n".join(["\ufeff#version: 0.2", *merges, ""]).encode())
    assert_refused(cli("convert", sample, out, "--force"), "tokenizer_class")
    change_json(
        sample / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
        additional_special_tokens=["<|im_start|>"],
    )
    assert converted(sample, out)[0] | {"ggtools.source": ""} == expected | {"ggtools.source": ""}


def test_no_tokenizer_is_refused_with_the_files_sought(sample, out):
    (sample / "tokenizer.json").unlink()
    assert_refused(
        cli("convert", sample, out), "tokenizer.json", "tokenizer.model", "--no-tokenizer"
    )


def test_spare_rows_are_padded_and_added_tokens_keep_their_ids(roomy, out):
    add_tokens(
        roomy,
        AddedToken("<|tool|>", special=True),
        AddedToken("🦜", special=False),
        "two words",
        AddedToken("<old>", special=True),
    )
    change_json(
        roomy / "tokenizer_config.json",
        added_tokens_decoder={"507": {"content": "<new>", "special": True}},
    )
    change_json(
        roomy / "added_tokens.json",
        **{"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2, "extra": 509},
    )
    keys, notes = converted(roomy, out)
    assert keys["tokens"][504:] == [
        "<|tool|>",
        "🦜",
        "two words",
        "<new>",
        "[PAD508]",
        "extra",
        "[PAD510]",
        "[PAD511]",
    ]
    assert keys["token_type"][504:] == [3, 4, 4, 3, 5, 4, 5, 5]
    assert "renames '<old>'" in notes
    assert_ids(out, "<|tool|>🦜two words<new>extra", [504, 505, 506, 507, 509])
    change_json(roomy / "added_tokens.json", other=1)
    assert_refused(cli("convert", roomy, out, "--force"), "added_tokens.json", "<|im_start|>")


def test_a_token_without_a_row_is_refused_unless_it_is_an_idle_special_one(sample, out):
    add_tokens(sample, AddedToken("<image>", special=True))
    keys, notes = converted(sample, out)
    assert len(keys["tokens"]) == 512
    assert "dropped" in notes and "<image>" in notes
    change_json(sample / "generation_config.json", eos_token_id=[2, 512])
    assert_refused(cli("convert", sample, out, "--force"), "513", "512")
    (sample / "generation_config.json").unlink()
    add_tokens(sample, "plain")
    assert_refused(cli("convert", sample, out, "--force"), "514", "512", "plain")


def test_stop_tokens_of_generation_config_reach_llama_cpp(roomy, out):
    add_tokens(roomy, *(AddedToken(f"<stop{n}>", special=True) for n in range(3)))
    change_json(roomy / "generation_config.json", eos_token_id=[504, 505, 0])
    assert "stop" not in converted(roomy, out)[1]
    assert end_of_generation(out) == {0, 2, 504, 505}
    change_json(roomy / "generation_config.json", eos_token_id=[504, 505, 506])
    assert "will not stop at <stop2>" in converted(roomy, out)[1]
    assert "room for three" in ggtools.verify(roomy, out).limits[0]


def test_the_token_that_ends_a_turn_stops_even_if_no_file_lists_it(roomy, out):
    add_tokens(roomy, AddedToken("<done>", special=True))
    change_json(
        roomy / "tokenizer_config.json", chat_template=CHATML.replace("<|im_end|>", "<done>")
    )
    converted(roomy, out)
    assert 504 in end_of_generation(out)


@pytest.mark.parametrize("processor", [True, False])
@pytest.mark.parametrize("flag", [True, False, None])
def test_bos_is_added_just_when_transformers_adds_it(sample, out, processor, flag):
    save_byte_level(sample, bos=processor)
    change_json(sample / "tokenizer_config.json", add_bos_token=flag)
    converted(sample, out)
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(sample)
    assert oracles.llama_ids(out, "Hello", bos=True) == tokenizer("Hello").input_ids


def test_chat_templates_from_each_place(sample, out):
    key = "tokenizer.chat_template"
    assert converted(sample, out)[0][key] == CHATML
    change_json(
        sample / "tokenizer_config.json",
        chat_template=[
            {"name": "default", "template": "A\n"},
            {"name": "tool use", "template": "B"},
        ],
    )
    keys, _ = converted(sample, out)
    assert (keys[key], keys[f"{key}.tool_use"], keys[f"{key}s"]) == ("A\n", "B", ["tool_use"])
    change_json(sample / "chat_template.json", chat_template="C")
    assert converted(sample, out)[0][key] == "C"
    (sample / "chat_template.jinja").write_bytes("\ufeffD é\r\n".encode())
    (sample / "additional_chat_templates").mkdir()
    (sample / "additional_chat_templates" / "rag.jinja").write_text("E")
    keys, _ = converted(sample, out)
    assert (keys[key], keys[f"{key}.rag"]) == ("D é\n", "E")


def test_a_missing_chat_template_is_said(sample, out):
    change_json(sample / "tokenizer_config.json", chat_template=None)
    keys, notes = converted(sample, out)
    assert "tokenizer.chat_template" not in keys
    assert "no chat template" in notes


def test_what_llama_cpp_lacks_is_said_once_is_no_fault_and_survives_export(roomy, out):
    add_tokens(roomy, AddedToken("<mask>", lstrip=True, special=True))
    change_json(roomy / "tokenizer.json", normalizer={"type": "NFC"})
    _, notes = converted(roomy, out)
    assert notes.count("tokenize some texts differently") == 1
    assert "NFC" in notes and "lstrip on <mask>" in notes
    assert oracles.llama_ids(out, shown(notes)) != source_ids(roomy, shown(notes))
    report = ggtools.verify(roomy, out)
    assert report.ok and "lacks a feature" in report.limits[0]
    ggtools.export(out, out.parent / "back")
    assert source_ids(out.parent / "back", "cafe\u0301  <mask>") == source_ids(
        roomy, "cafe\u0301  <mask>"
    )


def test_metaspace_is_converted_with_a_note(sample, out):
    save_sentencepiece(sample, with_json=True)
    change_json(
        sample / "tokenizer.json",
        normalizer=None,
        pre_tokenizer={
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
    )
    assert "leading spaces" in converted(sample, out)[1]
    assert_ids(out, HARD, source_ids(sample, HARD))


def test_a_folder_named_phi3_does_not_change_the_tokenizer(sample, out):
    folder = sample.rename(sample.with_name("distilled-from-Phi3"))
    converted(folder, out)
    assert_ids(out, "<|im_end|> a", source_ids(folder, "<|im_end|> a"))


def test_phi3s_stripping_is_switched_on_whatever_the_folder_is_called(sample, out):
    save_sentencepiece(sample, size=510, with_json=True)
    add_tokens(
        sample,
        AddedToken("<|endoftext|>", special=True),
        AddedToken("<|end|>", special=True, rstrip=True),
    )
    change_json(sample / "tokenizer.json", lambda t: t["added_tokens"][2].update(rstrip=True))
    assert "differently" not in converted(sample, out)[1]
    assert_ids(out, "a<|end|>\n  b", source_ids(sample, "a<|end|>\n  b"))


def test_a_metaspace_that_adds_no_space_keeps_a_texts_own(sample, out):
    save_sentencepiece(sample, with_json=True)
    rule = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}
    change_json(sample / "tokenizer.json", normalizer=None, pre_tokenizer=rule)
    ggtools.convert(sample, out)
    ggtools.export(out, back := out.with_name("back"))
    exported = Tokenizer.from_file(str(back / "tokenizer.json"))
    for text in ("the cat", " the cat"):
        ids = exported.encode(text, add_special_tokens=False).ids
        assert oracles.llama_ids(out, text) == ids
        assert exported.decode(ids) == text


MISTRALS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("scheme", ["first", "always", "tokenizer.model"])
def test_chat_markers_get_no_stray_space(sample, out, scheme):
    (sample / "tokenizer.json").unlink()
    markers = ["[INST]", "[/INST]"]
    save_sentencepiece(sample, size=510, with_json=scheme != "tokenizer.model")
    if scheme != "tokenizer.model":
        add_tokens(sample, *(AddedToken(text, special=True) for text in markers))
        rule = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        change_json(sample / "tokenizer.json", normalizer=None, pre_tokenizer=rule)
    change_json(
        sample / "tokenizer_config.json",
        chat_template=MISTRALS,
        legacy=scheme == "always",
        additional_special_tokens=markers,
    )
    _, notes = converted(sample, out)
    theirs = auto_tokenizer(sample)
    prompt = theirs.apply_chat_template(turns("What is it?", "A cat.", "Why?"), tokenize=False)
    assert_ids(out, prompt, theirs.encode(prompt, add_special_tokens=False))
    text = shown(notes)
    assert oracles.llama_ids(out, text) != theirs.encode(text, add_special_tokens=False)

    ggtools.export(out, back := out.with_name("back"))
    assert source_ids(back, "a[INST] b") == theirs.encode("a[INST] b", add_special_tokens=False)
    spaced = out.with_name("spaced.gguf")
    assert cli("edit", out, spaced, "--set", PREFIX + "add_space_prefix=true").status == 0
    assert "chat prompts" in " ".join(ggtools.verify(sample, spaced).faults)


def test_llamas_class_obeys_add_prefix_space_and_its_other_changes_are_shown(sample, out):
    save_sentencepiece(sample, with_json=True)
    text = shown(converted(sample, out)[1])
    assert_ids(out, text, source_ids(sample, text))
    assert auto_tokenizer(sample).encode(text, add_special_tokens=False) != source_ids(sample, text)
    change_json(sample / "tokenizer_config.json", add_prefix_space=False)
    assert not converted(sample, out)[0]["add_space_prefix"]
    assert_ids(out, HARD, auto_tokenizer(sample).encode(HARD, add_special_tokens=False))


@pytest.mark.parametrize(
    ("model_type", "declared", "saved"),
    [
        ("qwen3_5", "Qwen2Tokenizer", "qwen2"),
        ("qwen3_5_moe_text", "Qwen2Tokenizer", "qwen2"),
        ("qwen3_5_text", "Qwen3_5Tokenizer", "qwen2"),
        ("qwen3_5_text", None, "qwen2"),
        ("qwen3_5_text", "Qwen2Tokenizer", "qwen2"),
        ("qwen3_5_text", "PreTrainedTokenizerFast", "qwen2"),
        ("qwen3", "Qwen2TokenizerFast", "dbrx"),
        ("qwen3", "PreTrainedTokenizerFast", "dbrx"),
        ("llama", "Qwen2Tokenizer", "dbrx"),
        ("granite", "Qwen2Tokenizer", "dbrx"),
    ],
)
def test_qwens_classes_decide_the_pattern_where_transformers_lets_them(
    tmp_path, model_type, declared, saved
):
    save_byte_level(tmp_path, "qwen35" if saved == "qwen2" else saved, size=2048)
    change_json(
        tmp_path / "tokenizer.json",
        lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(
            pattern={"Regex": SPLITS[saved][0]}
        ),
        normalizer={"type": "NFC"},
    )
    change_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
    wrapped = {"text_config": {}} if model_type == "qwen3_5" else {}
    change_json(tmp_path / "config.json", model_type=model_type, **wrapped)
    folder = locate(tmp_path)
    ours = read_tokenizer(folder, read_config(folder))
    expected = auto_tokenizer(tmp_path).encode(HARD, add_special_tokens=False)
    assert SourceEncoder(ours).encode(HARD) == expected
    assert bool(ours.notes) == (expected != source_ids(tmp_path, HARD))
    for text in map(shown, ours.notes):
        assert SourceEncoder(ours).encode(text) != source_ids(tmp_path, text)


def test_mistral_smalls_wrong_pattern_is_mended(sample, out):
    save_byte_level(sample, "tekken", size=511)
    add_tokens(sample, AddedToken("[INST]", special=True))
    expected = source_ids(sample, text := "The iPhone's 2025 HTTPServer isn't 'the' one.\n/")
    change_json(
        sample / "tokenizer.json",
        lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": LLAMA3}),
    )
    assert converted(sample, out)[0]["pre"] == "llama-bpe"
    change_json(sample / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    keys, notes = converted(sample, out)
    assert keys["pre"] == "tekken"
    assert "fix_mistral_regex" in notes
    assert_ids(out, text, expected)


def test_an_empty_template_file_does_not_hide_the_template(sample, out):
    (sample / "chat_template.jinja").write_text("\n")
    keys, notes = converted(sample, out)
    assert keys["tokenizer.chat_template"] == CHATML
    assert "chat_template.jinja" in notes and "empty" in notes


def test_an_adapters_template_and_settings_count_without_a_tokenizer(sample, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()

    def read():
        return read_tokenizer(locate(sample), read_config(locate(sample)), locate(adapter))

    change_json(adapter / "tokenizer_config.json", chat_template="A", eos_token="<|im_start|>")
    change_json(adapter / "generation_config.json", do_sample=False)
    assert (read().templates, read().stops[0], read().sampling["temp"]) == ({"default": "A"}, 1, 0)
    (adapter / "chat_template.jinja").write_text("B")
    assert read().templates == {"default": "B"}
    (adapter / "chat_template.jinja").unlink()
    (adapter / "tokenizer_config.json").unlink()
    shutil.copy(sample / "tokenizer.json", adapter)
    assert read().templates == {"default": CHATML}
