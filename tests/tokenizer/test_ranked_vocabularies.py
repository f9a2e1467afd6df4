"""tekken.json and tiktoken.model, judged by transformers' converters and by llama.cpp."""

import base64
import json

import pytest

import ggtools
from ggtools.tokenizer.byte_level.alphabet import as_bytes
from tests.support import oracles
from tests.support.files import Broken, assert_refused, change_json, cli, gguf_values
from tests.support.tokenizers_ import TEKKEN, save_byte_level, source_ids
from tests.tokenizer.released import KIMI, TEKKEN_NUM3
from tests.tokenizer.support import HARD, PREFIX, assert_ids, converted, resize_embedding

RANKED = 1500
SPECIAL = 30
ASCII = HARD.encode("ascii", "ignore").decode()
KIMIS = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "added_tokens_decoder": {
        str(RANKED): {"content": "[BOS]", "special": True},
        str(RANKED + 1): {"content": "[EOS]", "special": True},
        str(RANKED + 2): {"content": "<|im_end|>", "special": True},
        str(RANKED + 9): {"content": "<think>", "special": False},
    },
}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """In base64, by rank. There are more than RANKED."""
    trained = save_byte_level(tmp_path_factory.mktemp("ranks"), "tekken", size=RANKED + 50)
    ids = trained.get_vocab()
    return [base64.b64encode(as_bytes(text)).decode() for text in sorted(ids, key=ids.get)[3:]]


@pytest.fixture
def bare(sample):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (sample / name).unlink()
    return sample


@pytest.fixture
def tekken(bare, tokens):
    resize_embedding(bare, RANKED + SPECIAL)
    change_json(bare / "config.json", bos_token_id=1, eos_token_id=2)
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    change_json(
        bare / "tekken.json",
        config={
            "pattern": TEKKEN,
            "default_vocab_size": RANKED + SPECIAL,
            "default_num_special_tokens": SPECIAL,
            "version": "v7",
        },
        vocab=[{"rank": i, "token_bytes": t, "token_str": '"}'} for i, t in enumerate(tokens)],
        special_tokens=[{"rank": i, "token_str": text} for i, text in enumerate(specials)],
    )
    return bare


@pytest.fixture
def kimi(bare, tokens):
    resize_embedding(bare, RANKED + 256)
    change_json(bare / "config.json", bos_token_id=RANKED, eos_token_id=RANKED + 2)
    lines = (f"{token} {rank}\r\n" for rank, token in enumerate(tokens[:RANKED]))
    (bare / "tiktoken.model").write_bytes("".join(lines).encode())
    change_json(bare / "tokenizer_config.json", **KIMIS)
    (bare / "tokenization_kimi.py").write_text("raise SystemExit('never run')")
    return bare


def merges_of(tokenizer):
    return [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


@pytest.mark.parametrize(("name", "pattern"), [("tekken", TEKKEN), ("tekken-num3", TEKKEN_NUM3)])
def test_tekken_json_alone_gives_transformers_tokenizer(tekken, out, name, pattern):
    change_json(tekken / "tekken.json", lambda t: t["config"].update(pattern=pattern))
    converter = oracles.library("transformers.integrations.mistral.tokenizer").MistralConverter
    theirs = converter(str(tekken / "tekken.json")).converted()
    keys, _ = converted(tekken, out)
    assert keys["pre"] == name
    assert keys["tokens"] == [theirs.id_to_token(index) for index in range(RANKED + SPECIAL)]
    assert keys["merges"] == merges_of(theirs)
    text = f"[INST]{ASCII}[/INST]<SPECIAL_29>"
    assert_ids(out, text, theirs.encode(text).ids)
    assert oracles.llama_ids(out, "a", bos=True) == [1, *theirs.encode("a").ids]
    ggtools.export(out, back := out.with_name("back"))
    assert source_ids(back, HARD, special=True) == [1, *theirs.encode(HARD).ids]


def test_an_early_tekken_json_has_mistrals_usual_special_tokens(tekken, out):
    change_json(tekken / "tekken.json", lambda t: t.pop("special_tokens"))
    keys, _ = converted(tekken, out)
    assert keys["tokens"][19:21] == ["[TOOL_CONTENT]", "<SPECIAL_20>"]
    assert (keys["unknown_token_id"], keys["padding_token_id"]) == (0, 11)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t["vocab"][7].update(token_bytes="?"), "token number 7"),
        (lambda t: t["vocab"][7].update(token_bytes=t["vocab"][6]["token_bytes"]), "number 7"),
        (lambda t: t["vocab"][1200].update(rank=None), "token number 1200"),
        (lambda t: t.update(vocab=[]), "no tokens"),
        (lambda t: t["config"].pop("pattern"), "pattern"),
        (lambda t: t["config"].update(default_num_special_tokens=2), "default_num_special"),
        (lambda t: t["config"].update(default_num_special_tokens=10**9), "too many"),
        (lambda t: t["special_tokens"].pop(1), "ranked from 0"),
        (lambda t: (t.pop("special_tokens"), t["config"].update(version="v13")), "special_tokens"),
    ],
)
def test_a_broken_tekken_json_is_refused(tekken, out, change, words):
    change_json(tekken / "tekken.json", change)
    assert_refused(cli("convert", tekken, out), "tekken.json", words)


def test_tiktoken_model_alone_gives_kimis_tokenizer(kimi, out, tokens):
    converter = oracles.library("transformers.convert_slow_tokenizer").TikTokenConverter(
        pattern=KIMI
    )
    ranks = {base64.b64decode(token): rank for rank, token in enumerate(tokens[:RANKED])}
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own reader needs tiktoken.
    theirs = converter.converted()
    keys, notes = converted(kimi, out)
    assert (keys["pre"], keys["add_bos_token"]) == ("kimi-k2", False)
    assert keys["merges"] == merges_of(theirs)
    assert "renames" not in notes
    text = ASCII.lower() + "数学是科学的语言。abc漢字123"
    assert_ids(out, text, theirs.encode(text).ids)
    marks = f"<think><|im_end|><|reserved_token_{RANKED + 255}|>"
    assert_ids(out, marks, [RANKED + 9, RANKED + 2, RANKED + 255])


def test_a_tiktoken_model_of_unknown_rule_or_form_is_refused(kimi, out):
    config = kimi / "tokenizer_config.json"
    change_json(config, auto_map={"AutoTokenizer": ["tokenization_mine.TikTokenTokenizer", None]})
    assert_refused(cli("convert", kimi, out), "no splitting rule", "tokenizer.json")
    change_json(config, **KIMIS)
    (kimi / "tiktoken.model").write_text("IQ== 0\nIg==\n")
    assert_refused(cli("convert", kimi, out), "tiktoken.model", "token number 1")


def test_verify_takes_any_list_of_merges_that_follows_the_ranks(kimi, out, tmp_path):
    def faults(merges):
        file = Broken(out)
        file.set(PREFIX + "merges", merges)
        return " ".join(ggtools.verify(kimi, file.save(tmp_path / "other.gguf")).faults)

    ggtools.convert(kimi, out)
    # One merge for each token, as llama.cpp's converter writes for Kimi.
    trained = merges_of(save_byte_level(tmp_path, "tekken", size=RANKED + 3))
    assert len(trained) < len(gguf_values(out)[PREFIX + "merges"])
    assert not faults(trained)
    assert "merges differ" in faults(trained[::-1])
    assert "token ids differ" in faults([m for m in trained if m != "Ġt he"])
