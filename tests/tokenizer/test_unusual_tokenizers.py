"""Tokenizers that take a less usual setting of llama.cpp, or that it can only just follow."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

import ggtools
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile
from ggtools.formats.tokens import LINE_RULES
from ggtools.tokenizer.sentencepiece.source import BYTE_TOKENS
from ggtools.tokenizer.source.document import parse_tokenizer_json
from tests.embedders.support import save_unigram
from tests.support import oracles
from tests.support.files import Broken, assert_refused, change_json, cli
from tests.support.tokenizers_ import (
    CORPUS,
    add_tokens,
    end_of_generation,
    save_byte_level,
    save_sentencepiece,
    source_ids,
)
from tests.tokenizer.released import DIGITS
from tests.tokenizer.support import (
    HARD,
    PREFIX,
    assert_ids,
    converted,
    resize_embedding,
    runtime,
)


def test_glms_prefix_is_left_to_its_template_and_all_three_stops_hold(sample, out):
    from tokenizers.processors import TemplateProcessing

    tokenizer = save_byte_level(sample, size=508)
    tokenizer.add_special_tokens(["[gMASK]", "<sop>", "<|user|>", "<|observation|>"])
    marks = [("[gMASK]", 508), ("<sop>", 509)]
    tokenizer.post_processor = TemplateProcessing("[gMASK] <sop> $A", special_tokens=marks)
    tokenizer.save(str(sample / "tokenizer.json"))
    change_json(sample / "tokenizer_config.json", bos_token=None, eos_token="<|endoftext|>")
    change_json(sample / "generation_config.json", eos_token_id=[0, 510, 511])
    keys, notes = converted(sample, out)
    assert (keys["eot_token_id"], keys["eom_token_id"]) == (510, 511)
    assert end_of_generation(out) >= {0, 510, 511}
    assert "starts with '[gMASK]<sop>'" in notes
    expected = source_ids(sample, "Hello", special=True)
    assert oracles.llama_ids(out, "[gMASK]<sop>Hello", bos=True) == expected
    assert "one token at most" in " ".join(ggtools.verify(sample, out).limits)
    ggtools.export(out, back := out.with_name("back"))
    assert source_ids(back, "Hello", special=True) == expected
    wrong = Broken(out)
    wrong.set(PREFIX + "add_bos_token", True)
    assert "texts start" in " ".join(ggtools.verify(sample, wrong.save(out)).faults)


def save_listed_merges(folder, metaspace):
    """SentencePiece's spelling, but trained by tokenizers, so with one merge for each token."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<pad>", "<s>", "</s>", *BYTE_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=special, limit_alphabet=80, show_progress=False
    )
    tokenizer.train_from_iterator("\n".join(CORPUS[:40]).splitlines(), trainer)
    document = json.loads(tokenizer.to_str())
    del document["added_tokens"][3:]
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    resize_embedding(folder, 1002)


@pytest.mark.parametrize("name", ["sarvam-moe", "mmbert"])
def test_sentencepieces_spelling_with_a_list_of_merges_is_exact(sample, out, name):
    save_listed_merges(sample, metaspace=name == "mmbert")
    if name == "mmbert":
        add_tokens(sample, "\n", AddedToken("<mask>", special=True, lstrip=True))
    keys, notes = converted(sample, out)
    assert (keys["model"], keys["pre"]) == ("gpt2", name)
    assert "differently" not in notes
    text = HARD + " a <mask> b</s>c"
    assert_ids(out, text, source_ids(sample, text))
    ggtools.export(out, back := out.with_name("back"))
    assert source_ids(back, text) == source_ids(sample, text)


def test_each_name_for_sentencepieces_spelling_is_run_and_exported(sample, out):
    save_listed_merges(sample, metaspace=False)
    add_tokens(sample, "\n\n")
    ggtools.convert(sample, out)
    file = Broken(out)
    file.set(PREFIX + "token_type", lambda types: [*types[:1000], 1, 5])
    del file.keys["ggtools.source"], file.keys[PREFIX + "add_bos_token"]
    for name in LINE_RULES:
        file.set(PREFIX + "pre", name)
        ours = runtime(file.save(out))
        text = HARD + "\n\na"
        assert ours.before + ours.encode(text) == oracles.llama_ids(out, text, bos=True), name
        ggtools.export(out, back := out.with_name(name))
        assert source_ids(back, "the  cat", special=True) == ours.before + ours.encode("the  cat")


def test_a_split_at_digits_is_refused_only_if_tokens_cross_it(sample, out):
    save_sentencepiece(sample, size=511, with_json=True)
    change_json(sample / "tokenizer.json", pre_tokenizer=DIGITS)
    converted(sample, out)
    assert_ids(out, HARD, source_ids(sample, HARD))
    change_json(sample / "tokenizer.json", lambda t: t["model"]["vocab"].update(x86=511))
    assert_refused(cli("convert", sample, out, "--force"), "cannot split", "Digits")


def test_settings_that_change_no_ids_are_passed_over(sample, out):
    expected, _ = converted(sample, out)
    change_json(
        sample / "tokenizer.json", lambda t: t["model"].update(byte_fallback=True, dropout=0.1)
    )
    assert converted(sample, out)[0] == expected


def test_a_unigram_keeps_its_nfc(sample, out):
    save_unigram(sample)
    resize_embedding(sample, 1000)
    change_json(sample / "tokenizer.json", normalizer={"type": "NFC"})
    keys, notes = converted(sample, out)
    assert keys["normalizer.nfc"] and "newer than b9222, for NFC" in notes
    assert_ids(out, "cafe\u0301", source_ids(sample, "café"))
    ggtools.export(out, back := out.with_name("back"))
    assert source_ids(back, "cafe\u0301") == source_ids(sample, "café")


@pytest.mark.parametrize("name", ["GPTNeoXTokenizer", "CohereTokenizer"])
def test_a_class_gives_merges_txt_its_rule_and_tokenizer_json_a_note(sample, out, name):
    tokenizer = save_byte_level(sample, "llama-bpe", size=500)
    roles = dict.fromkeys(("unk", "pad", "cls", "sep", "mask"), "<|endoftext|>")
    settings = {f"{role}_token": text for role, text in roles.items()}
    change_json(sample / "tokenizer_config.json", tokenizer_class=name, **settings)
    assert "which transformers 5 overrides" in converted(sample, out)[1]
    (sample / "tokenizer.json").unlink()
    tokenizer.model.save(str(sample))
    converted(sample, out)
    theirs = getattr(oracles.library("transformers"), name).from_pretrained(sample)
    text = HARD.replace("\u0301", "")
    assert_ids(out, text, theirs.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("indent", [None, 2])
def test_merges_parsed_in_batches_are_the_files(tmp_path, indent):
    awkward = ['"', "],[", "\\", '"merges":[', "🙂", "\n]"]
    pairs = [[awkward[n % 6], f"{n}{awkward[n % 5]}"] for n in range(2500)]
    text = json.dumps({"model": {"vocab": {'"merges': 0}, "merges": pairs}, "z": 1}, indent=indent)
    (path := tmp_path / "tokenizer.json").write_text(text)
    merges = parse_tokenizer_json(LocalFile.at(path))["model"]["merges"]
    assert merges == [" ".join(pair) for pair in pairs[:2000]] + pairs[2000:]
    path.write_text(text.replace('"z": 1', '"z": '))
    with pytest.raises(GGToolsError, match=f"line {text.count(chr(10)) + 1},"):
        parse_tokenizer_json(LocalFile.at(path))
