"""The splitting rules of released tokenizers, and llama.cpp's name for each.

A rule is recognised by its structure alone. Each is spelled as in its model's tokenizer.json or,
where llama.cpp's src/llama-vocab.cpp is our only source, as that file quotes it.
"""

from typing import NamedTuple

from ggtools.tokenizer.byte_level.pre_tokenizers import (
    BLANKS,
    BOPOMOFO,
    CASED_LETTERS,
    CASELESS_CONTRACTIONS,
    CHINESE_AND_KANA,
    DEEPSEEK_PUNCTUATION,
    DEEPSEEK_SCRIPTS,
    DIGIT,
    GPT2,
    HALVING_BLANKS,
    OTHERS,
    PRE_TOKENIZERS,
    SENTENCE_ENDS,
    SPACES,
    THOUSANDS,
    THREE_DIGITS,
    WIDE_PUNCTUATION,
    after_words,
    cased_words,
    words,
)
from ggtools.tokenizer.byte_level.steps import (
    CONTRACTIONS,
    digits_step,
    split_by,
    split_step,
    structure,
)
from ggtools.tokenizer.common.source import Pieces, Step


def _words(digits: str, **parts: str) -> str:
    return words(digits, **parts).replace(CASELESS_CONTRACTIONS, CONTRACTIONS)


_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _cased(ending: str = f"{CONTRACTIONS}?", unless: str = "") -> str:
    return cased_words(f"[{_UPPER}{unless}]", f"[{_LOWER}{unless}]", ending)


# PRETOKENIZE_REGEX in transformers' models/qwen2/tokenization_qwen2.py and models/qwen3_5/.
QWEN2_SPLIT = _words(DIGIT)
QWEN35_SPLIT = _words(DIGIT, letters=r"[\p{L}\p{M}]+", others=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
LLAMA3_SPLIT = _words(THREE_DIGITS)
TEKKEN_SPLIT = f"{_cased(ending='')}|{after_words(DIGIT)}"
# pat_str in Kimi K2's tokenization_kimi.py.
KIMI_SPLIT = "|".join(
    [r"[\p{Han}]+", _cased(unless=r"&&[^\p{Han}]"), THREE_DIGITS, rf"{OTHERS}[\r\n]*", BLANKS]
)
_GPT4O = f"{_cased()}|{after_words(THREE_DIGITS)}"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+"
)
_DEEPSEEK_V3 = rf"{_DEEPSEEK_WORDS}[\r\n]*|{BLANKS}"
_TRINITY_DIGITS = (
    r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}",
    r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)",
    r"\A\p{Nd}{3}|\G\p{Nd}{3}",
)
_TRINITY_SCRIPTS = (
    "(?:[\u4e00-\u9fff\u3040-\u309f\u30a0-\u30ff\u3400-\u4dbf\uf900-\ufaff\uff65-\uff9f"
    "\u2f00-\u2fdf]+|[\u0e00-\u0e7f]+|[\u0e80-\u0eff]+|[\u1780-\u17ff]+"
    "|[\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff]+|[\uac00-\ud7af\u1100-\u11ff]+)"
)
_BLOOM = rf" ?[^(\s|[{SENTENCE_ENDS}])]+"
_EACH_DIGIT = digits_step(individual=True)
_NUMBERS = digits_step(individual=False)
_PUNCTUATION_RUNS: Step = {"type": "Punctuation", "behavior": "Contiguous"}

_ASCII_CASE = "letter case beyond ASCII, and in older builds combining marks"
_CASE = "a split before a capital"
_BEFORE_NUMBERS = "a split before a number"
_WIDE_SPACES = "this rule's handling of spaces beyond ASCII"


class Splitting(NamedTuple):
    model: str
    """A released model that has it."""
    names: tuple[str, ...]
    """What we write: the first, unless a second has the tokenizer's ignore_merges."""
    steps: list[Step]
    lacks: str = ""
    """What llama.cpp's version of it leaves out."""

    @property
    def steps_in_llama_cpp(self) -> list[Step]:
        return split_by(*PRE_TOKENIZERS[self.names[0]].patterns)


SPLITTINGS = (
    # After GPT-2.
    Splitting("GPT-2", ("gpt-2",), split_by(GPT2)),
    Splitting("SmolLM", ("smollm",), split_by(DIGIT, GPT2)),
    Splitting(
        "a file without tokenizer.ggml.pre",
        ("default",),
        split_by(*PRE_TOKENIZERS["default"].patterns),
    ),
    Splitting(
        "Falcon",
        ("falcon",),
        [*split_by(_PUNCTUATION_RUNS, GPT2), _NUMBERS, split_step("[0-9][0-9][0-9]")],
        _BEFORE_NUMBERS,
    ),
    Splitting(
        "Chameleon",
        ("chameleon",),
        split_by(
            "<sentinel:[0-9]+>",
            "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z",
            r"([\t\n]|    |  )",
            _EACH_DIGIT,
            {"type": "Punctuation", "behavior": "Isolated"},
            GPT2,
        ),
    ),
    # After GPT-4.
    Splitting("Llama 3", ("llama-bpe", "dbrx"), split_by(LLAMA3_SPLIT)),
    Splitting("Qwen2", ("qwen2",), split_by(QWEN2_SPLIT)),
    Splitting("Qwen3.5", ("qwen35",), split_by(QWEN35_SPLIT)),
    Splitting("Jais 2", ("jais-2",), split_by(_words(THREE_DIGITS, blanks=HALVING_BLANKS))),
    Splitting("Seed-Coder", ("seed-coder",), split_by(_words(DIGIT, others=OTHERS))),
    Splitting(
        "K-EXAONE",
        ("exaone-moe",),
        split_by(
            _words(DIGIT, letters=r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", others=rf"{OTHERS}[\r\n/]?")
        ),
    ),
    Splitting(
        "K2 Horizon",
        ("k2-horizon",),
        split_by(_words(THREE_DIGITS, letters=r"(?:\p{L}|\p{M}|\u200C|\u200D)+")),
    ),
    Splitting("MiniCPM5", ("minicpm5",), split_by(THREE_DIGITS, _words(r"\p{N}+"))),
    Splitting(
        "Laguna",
        ("laguna",),
        split_by(split_step(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext"), QWEN2_SPLIT),
        "this rule's handling of CR LF",
    ),
    Splitting("ufakzeka", ("ufakzeka",), split_by(QWEN2_SPLIT.removeprefix(f"{CONTRACTIONS}|"))),
    # After GPT-4o.
    Splitting("GPT-4o", ("gpt-4o", "granite-embed-multi-97m"), split_by(_GPT4O), _ASCII_CASE),
    Splitting("Mistral NeMo", ("tekken",), split_by(TEKKEN_SPLIT), _ASCII_CASE),
    Splitting(
        "Tekken with groups of three digits",
        ("tekken-num3",),
        split_by(_cased(ending="") + "|" + after_words(THOUSANDS + r"|\p{N}{1,2}")),
        "letter case beyond ASCII",
    ),
    Splitting(
        "Tiny Aya",
        ("tiny_aya",),
        split_by(r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O),
        f"{_CASE} or a number",
    ),
    Splitting(
        "Youtu-LLM",
        ("youtu",),
        split_by(
            rf"\p{{Hangul}}+|{WIDE_PUNCTUATION}|{BOPOMOFO}|{CHINESE_AND_KANA}",
            f"{_cased()}|{after_words(DIGIT)}",
        ),
        _CASE,
    ),
    Splitting(
        "Flint",
        ("flint",),
        split_by(
            THREE_DIGITS, CHINESE_AND_KANA, rf"{_cased()}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{BLANKS}"
        ),
        _CASE,
    ),
    Splitting("Kimi K2", ("kimi-k2",), split_by(KIMI_SPLIT), f"{_CASE}, and combining marks"),
    # After DeepSeek.
    Splitting(
        "DeepSeek LLM",
        ("deepseek-llm",),
        split_by(
            r"[\r\n]",
            rf"\s?{CASED_LETTERS}+",
            rf"\s?{DEEPSEEK_PUNCTUATION}+",
            r"\s+$",
            f"{DEEPSEEK_SCRIPTS}+",
            _EACH_DIGIT,
        ),
        f"a split between digits, and {_WIDE_SPACES}",
    ),
    Splitting(
        "DeepSeek Coder",
        ("deepseek-coder",),
        split_by(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"{DEEPSEEK_SCRIPTS}+", _EACH_DIGIT),
        _WIDE_SPACES,
    ),
    Splitting(
        "DeepSeek-V3", ("deepseek-v3",), split_by(THREE_DIGITS, CHINESE_AND_KANA, _DEEPSEEK_V3)
    ),
    Splitting(
        "Spark-X2.5",
        ("spark2_5",),
        split_by(
            THREE_DIGITS, CHINESE_AND_KANA, rf"{_DEEPSEEK_WORDS}|[\r\n]|{SPACES}", _EACH_DIGIT
        ),
    ),
    Splitting(
        "Trinity",
        ("afmoe",),
        split_by(_NUMBERS, *_TRINITY_DIGITS, _TRINITY_SCRIPTS, _DEEPSEEK_V3),
        f"{_BEFORE_NUMBERS}, and this rule's ranges of Asian scripts",
    ),
    # Those whose tokens can span words or punctuation.
    Splitting("BLOOM", ("bloom",), split_by(_BLOOM)),
    Splitting("Viking", ("viking",), split_by(_BLOOM, _EACH_DIGIT)),
    Splitting(
        "SuperBPE",
        ("superbpe",),
        split_by(_NUMBERS, r"(?=(\d{3})+(?!\d))"),
        "groups of digits beyond ASCII",
    ),
    Splitting("Zonos 3", ("zonos3",), split_by(*PRE_TOKENIZERS["zonos3"].patterns)),
    # llama.cpp's names for these two select Llama 3's pattern. For Falcon 3, another is nearer.
    Splitting(
        "Falcon 3",
        ("falcon",),
        [*split_by(_PUNCTUATION_RUNS, GPT2), _EACH_DIGIT],
        "a split before each digit",
    ),
    Splitting(
        "Falcon-H1",
        ("falcon-h1",),
        [*split_by(_PUNCTUATION_RUNS, TEKKEN_SPLIT), split_step("[0-9]")],
        f"{_CASE}, between digits and around punctuation, and combining marks",
    ),
)


def candidates(pieces: Pieces) -> list[Splitting]:
    """The known rules that split as this tokenizer does."""
    own = structure(pieces.pre_tokenizers)
    return [each for each in SPLITTINGS if structure(each.steps) == own]


def named(name: str) -> Splitting:
    """The rule for which llama.cpp has this name, whichever of its aliases that is."""
    patterns = PRE_TOKENIZERS[name].patterns
    return next(each for each in SPLITTINGS if PRE_TOKENIZERS[each.names[0]].patterns == patterns)
