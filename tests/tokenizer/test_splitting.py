"""Splitting rules, judged by llama.cpp's source, programs and vocabularies, and by tokenizers."""

import json
import random
import re
import subprocess
from collections import defaultdict
from functools import cache

import gguf
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

import ggtools
from ggtools.checks.tokens import HARD_TEXTS
from ggtools.formats.header import Header
from ggtools.formats.tokens import CHARACTER_RULES, LINE_RULES
from ggtools.source.settings import Settings
from ggtools.tokenizer.byte_level.pre_tokenizers import CASED_LETTERS, PRE_TOKENIZERS
from ggtools.tokenizer.byte_level.source import ByteLevelPieces
from ggtools.tokenizer.byte_level.splitting import SPLITTINGS, named
from ggtools.tokenizer.byte_level.unmergeable import unmergeable_words
from ggtools.tokenizer.common.convert import NEWER_RULES
from ggtools.tokenizer.convert import from_gguf
from ggtools.tokenizer.runtime import knows_pre_tokenizer
from ggtools.tokenizer.source import SourceEncoder
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli
from tests.support.places import ROOT
from tests.support.tokenizers_ import CORPUS, GPT4O, LLAMA3, SPECIAL, add_tokens, source_ids
from tests.tokenizer.released import BYTES, EXACT, GPT2, NEAR, kept, sequence
from tests.tokenizer.support import HARD, PREFIX, assert_ids, converted, resize_embedding, runtime

LEFT_OUT = {
    "whitespace": "BPE on plain characters that drops spaces, in a family that we do not convert",
    "soprano": "BPE on lower-case characters with an unknown token, in a speech model",
}
"""The names that we neither write nor run, and why."""
WRITTEN = {name for each in SPLITTINGS for name in each.names} | {"mmbert", "sarvam-moe"}
ROWS = 2048
PARTS = [
    *" \n\r\t'/.,!`~$(|_aAsStT0123",
    "  ",
    "    ",
    "ll",
    "1234567",
    "IMGIMGABZ",
    "<sentinel:1>",
]
PARTS += [
    "é",
    "É",
    "́",
    "\u200c",
    "½",
    "٣",
    "中",
    "文",
    "あ",
    "한",
    "ㄅ",
    "ก",
    "。",
    "！",
    "…",
    "क",
    "ि",
    "🙂",
    "豈",
    "ꀀ",
]
PARTS += ["\u3000", "\u00a0", "\u2003", "[\u200c"]
TEXT = HARD + "".join(random.Random(0).choices(PARTS, k=700))
PROSE = "The people of the town say that it isn't far.\n\nThere were 25 of them, or 1999"


def trained(steps, corpus):
    tokenizer = Tokenizer(models.BPE())
    document = json.loads(tokenizer.to_str()) | {"pre_tokenizer": sequence(steps)}
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=ROWS - 8,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer.to_str()


@cache
def unsplit():
    """A tokenizer.json whose merges cross every boundary, so that a missing split shows."""
    return trained([BYTES], [TEXT, *HARD_TEXTS])


def use(folder, document, steps):
    (folder / "tokenizer.json").write_text(document, "utf-8")
    change_json(folder / "tokenizer.json", pre_tokenizer=sequence(steps))
    resize_embedding(folder, ROWS)


def write_vocabulary(path, name, tokens, merges):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def unsplit_vocabulary(path, name):
    model = json.loads(unsplit())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "unmergeable"]
    return write_vocabulary(path, name, tokens, list(map(" ".join, model["merges"])))


@cache
def llama_cpps_rules():
    """By name: its patterns as C++, and the statements that set its flags."""
    source = (oracles.llama_cpp_source() / "src" / "llama-vocab.cpp").read_text("utf-8")
    source = re.sub(r"(?m)^\s*//.*\n", "", source)
    patterns = {}
    cases = r"((?:(?:case LLAMA_VOCAB_PRE_TYPE_\w+|default):\s*)+)regex_exprs = (\{.*?\});"
    for labels, listed in re.findall(cases, source, re.DOTALL):
        for label in re.findall(r"(?:TYPE_)?([A-Z0-9_]+|default):", labels):
            patterns[label.rpartition("PRE_TYPE_")[2].upper()] = " ".join(listed.split())
    rules = {}
    condition = r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)'
    branch = condition + r"\) \{\s*pre_type = LLAMA_VOCAB_PRE_TYPE_(\w+);([^}]*)"
    for names, label, flags in re.findall(branch, source):
        rules |= dict.fromkeys(re.findall('"(.+?)"', names), (patterns[label], flags))
    assert rules.keys() == set(re.findall('tokenizer_pre == "(.+?)"', source))
    return rules


def test_every_name_in_llama_cpps_source_is_known_with_its_flags(tmp_path):
    rules = llama_cpps_rules()
    assert rules.keys() == {*PRE_TOKENIZERS, *LINE_RULES, *LEFT_OUT}
    assert LEFT_OUT.keys() == set(CHARACTER_RULES)
    assert all(map(knows_pre_tokenizer, rules)) and not knows_pre_tokenizer("llama-bpe2")
    assert CASED_LETTERS in rules["deepseek-llm"][0]
    for name in PRE_TOKENIZERS:
        flags = rules[name][1]
        ours = runtime(write_vocabulary(tmp_path / "v.gguf", name, list("abcdefghijkl"), ["a b"]))
        assert ours.model.ignore_merges == ("ignore_merges = true" in flags), name
        assert bool(ours.before) == ("add_bos = true" in flags), name
        assert bool(ours.pair_marks[0]) == ("add_sep = true" in flags), name
        assert (ours.bos < 0) == ("special_bos_id = LLAMA_TOKEN_NULL" in flags), name
        assert named(name).names[0] in rules


def test_each_of_llama_cpps_patterns_is_run_as_it_runs_them(tmp_path):
    aliases = defaultdict(list)
    for name in PRE_TOKENIZERS:
        aliases[llama_cpps_rules()[name][0]].append(name)
    for names in aliases.values():
        assert len({PRE_TOKENIZERS[name].patterns for name in names}) == 1, names
    text = f"unmergeable\n{TEXT}"
    for name in [names[0] for names in aliases.values()] + ["nemotron-3.5-embed"]:
        path = unsplit_vocabulary(tmp_path / "v.gguf", name)
        assert runtime(path).encode(text) == oracles.llama_ids(path, text), name


def test_each_rule_is_written_and_tested():
    written = {name for each in SPLITTINGS for name in each.names}
    every_rule = {rule.patterns for rule in PRE_TOKENIZERS.values()}
    assert {PRE_TOKENIZERS[name].patterns for name in written} == every_rule
    tested = {PRE_TOKENIZERS[name].patterns for name, _ in (EXACT | NEAR).values()}
    assert every_rule - tested == {PRE_TOKENIZERS["default"].patterns}


def test_the_manual_lists_the_names_that_are_written():
    manual = (ROOT / "docs" / "models.md").read_text("utf-8")
    table = manual.partition("| llama.cpp | Names |")[2].partition("\n\nThe name")[0]
    listed = dict(re.findall(r"`([\w-]+)`(\*?)", table))
    assert listed == {name: "*" if name in NEWER_RULES else "" for name in WRITTEN}


def test_just_the_names_that_b9222_refuses_get_a_note(tmp_path):
    older = oracles.older_program("llama-tokenize")

    def loads(name):
        path = write_vocabulary(tmp_path / "v.gguf", name, list("abcdefghijkl"), ["a b"])
        command = [older, "-m", path, "-p", "a", "--ids"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    assert {name for name in WRITTEN if not loads(name)} == set(NEWER_RULES)


@pytest.mark.parametrize("model", EXACT)
def test_a_rule_that_llama_cpp_has_gives_the_sources_ids(sample, out, model):
    name, steps = EXACT[model]
    use(sample, unsplit(), steps)
    keys, notes = converted(sample, out)
    assert (keys["pre"], keys["clean_spaces"]) == (name, False)
    assert "differently" not in notes
    assert (f"newer than b9222, for the pre-tokenizer {name}" in notes) == (name in NEWER_RULES)
    assert_ids(out, TEXT, source_ids(sample, TEXT))


@pytest.mark.parametrize("model", NEAR)
def test_a_rule_that_llama_cpp_comes_near_is_noted_and_is_no_fault(sample, out, model):
    name, steps = NEAR[model]
    use(sample, trained(steps, [*CORPUS[:20], *HARD_TEXTS * 2, PROSE, PROSE]), steps)
    keys, notes = converted(sample, out)
    assert keys["pre"] == name
    assert "tokenize some texts differently" in notes
    assert_ids(out, PROSE, source_ids(sample, PROSE))
    use(sample, unsplit(), steps)
    converted(sample, out)
    assert (
        cli("edit", out, wrong := out.with_name("wrong.gguf"), "--set", f"{PREFIX}pre=bloom").status
        == 0
    )
    assert "token ids differ" in " ".join(ggtools.verify(sample, wrong).faults)


@pytest.mark.parametrize(
    ("steps", "shown", "advice"),
    [
        (
            [LLAMA3.replace("1,3", "1,4"), BYTES],
            json.dumps(LLAMA3.replace("1,3", "1,4")),
            "nearest is",
        ),
        (
            [LLAMA3.replace(r"|\s*[\r\n]+", ""), BYTES],
            "ByteLevel",
            "nearest is llama-bpe (Llama 3)",
        ),
        (
            [*EXACT["DeepSeek-V3"][1][:2], kept(EXACT["DeepSeek-V3"][1][2]), BYTES],
            "Removed",
            "nearest",
        ),
        (["(", BYTES], '"("', "--no-tokenizer"),
        ([GPT2 | {"add_prefix_space": True}], "add_prefix_space", "Set it to false"),
        ([{"type": "Whitespace"}], "neither a ByteLevel", "--no-tokenizer"),
    ],
)
def test_an_unknown_rule_is_refused_with_a_way_forward(sample, out, steps, shown, advice):
    change_json(sample / "tokenizer.json", pre_tokenizer=sequence(steps))
    assert_refused(cli("convert", sample, out), shown, advice)


def test_ignore_merges_picks_the_name_and_a_newer_one_only_where_it_matters(sample, out):
    def ignore_merges(document):
        document["model"]["ignore_merges"] = True

    use(sample, unsplit(), [LLAMA3, BYTES])
    change_json(sample / "tokenizer.json", ignore_merges)
    assert converted(sample, out)[0]["pre"] == "llama-bpe"
    change_json(sample / "tokenizer.json", pre_tokenizer=sequence([GPT4O, BYTES]))
    assert converted(sample, out)[0]["pre"] == "gpt-4o"
    change_json(sample / "tokenizer.json", lambda t: t["model"]["vocab"].update(zebra=ROWS - 8))
    assert "newer than b9222" in converted(sample, out)[1]
    assert_ids(out, "zebra", [ROWS - 8])
    change_json(sample / "tokenizer.json", pre_tokenizer=sequence(NEAR["Kimi K2"][1]))
    assert "ignore_merges true with this rule, which decides zebra" in converted(sample, out)[1]


def test_unmergeable_words_are_those_that_tokenizers_does_not_merge():
    model = json.loads(unsplit())["model"]
    pairs = [tuple(pair) for pair in model["merges"]]
    random.Random(0).shuffle(pairs)
    merger = models.BPE(model["vocab"], pairs[100:])
    expected = [word for word in model["vocab"] if len(merger.tokenize(word)) > 1]
    pieces = ByteLevelPieces(model["vocab"], list(map(" ".join, pairs[100:])))
    assert unmergeable_words(pieces, ()) == expected
    assert 100 < len(expected) < len(pairs)


def test_added_runs_of_spaces_are_cut_out_as_in_gpt_neox(sample, out):
    use(sample, unsplit(), [GPT2])
    add_tokens(sample, *(AddedToken(" " * count, normalized=True) for count in (5, 4, 3, 2)))
    change_json(sample / "tokenizer.json", normalizer={"type": "NFC"})
    assert "the normalizer (NFC)" in converted(sample, out)[1]
    text = "".join(f"a{' ' * count}b\n" for count in range(14))
    assert_ids(out, text, source_ids(sample, text))


@pytest.mark.parametrize(
    "name",
    [
        "command-r",
        "deepseek-coder",
        "deepseek-llm",
        "falcon",
        "gemma-4",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "mpt",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_real_vocabularies_give_the_ids_of_llama_cpps_test_files(name):
    path = oracles.llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizers = [runtime(path)]
    if name in ("deepseek-coder", "deepseek-llm", "falcon", "mpt", "refact"):
        # The answers are those of the released tokenizer.json, which export must restore.
        exported = from_gguf.read_tokenizer(Header(ggtools.open(path)), Settings({}, ""))
        tokenizers.append(SourceEncoder(exported))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    answers = path.with_suffix(".gguf.out").read_text("utf-8").splitlines()
    assert len(texts) > 40
    for text, ids in zip(texts, answers, strict=False):
        for tokenizer in tokenizers:
            assert tokenizer.encode(text) == list(map(int, ids.split())), text
