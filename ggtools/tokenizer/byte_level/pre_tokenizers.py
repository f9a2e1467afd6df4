"""How llama.cpp splits a text into words, for each value of tokenizer.ggml.pre.

The names and flags are those of llama_vocab::impl::load, and the patterns those of
llm_tokenizer_bpe, in src/llama-vocab.cpp. Where src/unicode.cpp runs a pattern otherwise than it
reads, the pattern here says what happens. Each must suit `re`, `regex` and Oniguruma, and must
capture nothing.
"""

import re
from typing import NamedTuple

# Classes of characters that tokenizer.json and llama.cpp spell alike.
CHINESE_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
BOPOMOFO = "[\u3105-\u312f]+"
WIDE_PUNCTUATION = (
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
)
SENTENCE_ENDS = ".,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c"
DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]"
DEEPSEEK_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
CASED_LETTERS = (
    "[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]"
)

# Parts of patterns that they spell alike.
LEAD = r"[^\r\n\p{L}\p{N}]?"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
OTHERS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s+(?!\S)|\s+"
BLANKS = rf"\s*[\r\n]+|{SPACES}"
HALVING_BLANKS = "|".join(
    [r"\s*[\r\n]+", *(rf"\s{{{512 >> n}}}(?!\S)" for n in range(8)), r"\s{1,2}(?!\S)|\s{1}"]
)
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{OTHERS}|{SPACES}"
PUNCTUATION = r"[\p{P}!-/:-@\[-`{-~]"
CASELESS_CONTRACTIONS = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"

_LETTER_OR_MARK = r"[\p{L}\p{M}]"
_ENDING = f"{CASELESS_CONTRACTIONS}?"
_HAN = (  # unicode_cpt_is_han
    "[\u4e00-\u9fff\u3400-\u4dbf\U00020000-\U0002a6df\U0002a700-\U0002ebef\uf900-\ufaff"
    "\U0002f800-\U0002fa1f]"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
    "\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\u1100-\u11ff]+"
)
# unicode_regex_split_custom_afmoe cuts after each group of digits, but not before the first.
_UP_TO_THOUSANDS = rf"[^\p{{N}}]*{THOUSANDS}|[^\p{{N}}]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK_V3 = rf"{_DEEPSEEK_WORDS}[\r\n]*|{BLANKS}"
_BLOOM = rf" ?[^(\s|{SENTENCE_ENDS})]+"
# \p{Lu}, \p{Ll} and the like each match every letter, so such words never end at a capital.
_UNCASED = f"{LEAD}{_LETTER_OR_MARK}+{_ENDING}"

# Unicode's categories, as far as they lie in ASCII.
_ASCII_CATEGORIES = {
    r"\p{L}": "A-Za-z",
    r"\p{M}": r"\x80",  # It has no marks, and a class cannot be empty.
    r"\p{N}": "0-9",
    r"\p{P}": re.escape("!\"#%&'()*,-./:;?@[\\]_{}"),
    r"\p{S}": re.escape("$+<=>^`|~"),
}
_SET_OR_CATEGORY = r"\[(?:\\.|[^\]\\])+\]|\\p\{\w\}"


def _in_ascii(match: re.Match[str]) -> str:
    characters = match[0] if match[0].startswith("[") else f"[{match[0]}]"
    for category, members in _ASCII_CATEGORIES.items():
        characters = characters.replace(category, members)
    return characters


def _but_spaces(characters: str) -> str:
    """A space beyond ASCII is in no class that lists it: llama.cpp first makes it a tab."""
    return rf"(?:(?!\s){characters})+"


def words(
    digits: str,
    letters: str = r"\p{L}+",
    others: str = rf"{OTHERS}[\r\n]*",
    blanks: str = BLANKS,
) -> str:
    """GPT-4's pattern, with other parts."""
    return f"{CASELESS_CONTRACTIONS}|{LEAD}{letters}|{digits}|{others}|{blanks}"


def cased_words(upper: str, lower: str, ending: str) -> str:
    """A new word starts at a capital."""
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


def after_words(digits: str) -> str:
    """What follows the words in GPT-4o's pattern."""
    return rf"{digits}|{OTHERS}[\r\n/]*|{BLANKS}"


def _ascii_cased(ending: str, digits: str) -> str:
    not_lower = f"(?:(?={_LETTER_OR_MARK})[^a-z])"
    not_upper = f"(?:(?={_LETTER_OR_MARK})[^A-Z])"
    return f"{cased_words(not_lower, not_upper, ending)}|{after_words(digits)}"


class PreTokenizer(NamedTuple):
    names: str
    """The values of tokenizer.ggml.pre that select it, with spaces between them."""
    patterns: tuple[str, ...]
    """Each splits the words of the one before."""
    ignore_merges: bool = False
    """A word that is in the vocabulary skips merging."""
    adds_bos: bool = False
    """Where no key says."""

    def split(self, text: str) -> list[str]:
        parts = [text]
        for pattern in self.patterns:
            if text.isascii():  # Importing `regex` takes longer than tokenizing a short text.
                in_ascii = re.sub(_SET_OR_CATEGORY, _in_ascii, pattern)
                compiled = re.compile(f"({in_ascii})", re.ASCII)
            else:
                import regex

                compiled = regex.compile(f"({pattern})")
            parts = [part for word in parts for part in compiled.split(word) if part]
        return parts


_LLAMA3 = (words(THREE_DIGITS),)
_GPT4O = (_ascii_cased(_ENDING, THREE_DIGITS),)
_PRE_TOKENIZERS = (
    # After GPT-2.
    PreTokenizer(
        "gpt-2 phi-2 exaone4 mpt olmo jais roberta-bpe modern-bert gigachat a.x-4.0 mellum "
        "trillion granite-docling jina-es jina-de jina-v2-es jina-v2-de jina-v1-en jina-v2-code",
        (GPT2,),
    ),
    PreTokenizer(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (DIGIT, GPT2)
    ),
    PreTokenizer("default", (r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    PreTokenizer("falcon", (f"{PUNCTUATION}+", GPT2, "[0-9][0-9][0-9]")),
    PreTokenizer(
        "chameleon",
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, PUNCTUATION, GPT2),
        adds_bos=True,
    ),
    # After GPT-4.
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2",
        _LLAMA3,
        ignore_merges=True,
        adds_bos=True,
    ),
    PreTokenizer("glm4 glm5", _LLAMA3, ignore_merges=True),
    PreTokenizer("dbrx smaug-bpe chatglm-bpe", _LLAMA3),
    PreTokenizer(
        "qwen2 deepseek-r1-qwen stablelm2 kormo f2llmv2 domyn-edge megrez hunyuan solar-open "
        "grok-2 bailingmoe bailingmoe2 llada-moe",
        (words(DIGIT),),
    ),
    PreTokenizer(
        "qwen35", (words(DIGIT, f"{_LETTER_OR_MARK}+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
    ),
    PreTokenizer("jais-2", (words(THREE_DIGITS, blanks=HALVING_BLANKS),)),
    PreTokenizer("seed-coder", (words(DIGIT, others=OTHERS),)),
    PreTokenizer("exaone-moe", (words(DIGIT, r"\p{L}(?: ?\p{L}|\p{M})*", rf"{OTHERS}[\r\n/]?"),)),
    PreTokenizer("k2-horizon", (words(THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    PreTokenizer("minicpm5", (THREE_DIGITS, words(r"\p{N}+")), ignore_merges=True),
    PreTokenizer("laguna", (r"[^\n]+|\n+", words(DIGIT))),
    PreTokenizer("ufakzeka", (words(DIGIT).removeprefix(f"{CASELESS_CONTRACTIONS}|"),)),
    # After GPT-4o.
    PreTokenizer("gpt-4o llama4 kanana2 talkie minimax-m2", _GPT4O),
    PreTokenizer("granite-embed-multi-97m inkling2", _GPT4O, ignore_merges=True),
    PreTokenizer(
        "tekken pixtral nemotron-3.5-embed",
        (_ascii_cased("", DIGIT),),
        ignore_merges=True,
        adds_bos=True,
    ),
    PreTokenizer(
        "tekken-num3",
        (_ascii_cased("", THOUSANDS + r"|\p{N}{1,2}"),),
        ignore_merges=True,
        adds_bos=True,
    ),
    PreTokenizer(
        "tiny_aya cohere2moe", (_UP_TO_THOUSANDS, f"{_UNCASED}|{after_words(THREE_DIGITS)}")
    ),
    PreTokenizer(
        "youtu",
        (
            f"[\uac00-\ud7a3\u3131-\u318e]+|{WIDE_PUNCTUATION}|{BOPOMOFO}|{CHINESE_AND_KANA}",
            f"{_UNCASED}|{after_words(DIGIT)}",
        ),
        ignore_merges=True,
    ),
    PreTokenizer(
        "flint",
        (THREE_DIGITS, CHINESE_AND_KANA, rf"{_UNCASED}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{BLANKS}"),
    ),
    PreTokenizer(  # unicode_regex_split_custom_kimi_k2
        "kimi-k2",
        (
            rf"{_HAN}+|{LEAD}(?:(?!{_HAN})\p{{L}})+{_ENDING}|{THREE_DIGITS}|{OTHERS}[\r\n]*|{BLANKS}",
        ),
    ),
    # After DeepSeek.
    PreTokenizer(
        "deepseek-llm",
        (
            r"[\r\n]",
            rf"\s?{CASED_LETTERS}+",
            rf"\s?{_but_spaces(DEEPSEEK_PUNCTUATION)}",
            r"\s+$",
            _but_spaces(DEEPSEEK_SCRIPTS),
            r"\p{N}+",
        ),
    ),
    PreTokenizer(
        "deepseek-coder",
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _but_spaces(DEEPSEEK_SCRIPTS), DIGIT),
    ),
    PreTokenizer(
        "deepseek-v3 hunyuan-dense joyai-llm hy_v4", (THREE_DIGITS, CHINESE_AND_KANA, _DEEPSEEK_V3)
    ),
    PreTokenizer(
        "spark2_5", (THREE_DIGITS, CHINESE_AND_KANA, rf"{_DEEPSEEK_WORDS}|[\r\n]|{SPACES}", DIGIT)
    ),
    PreTokenizer("afmoe", (_UP_TO_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3)),
    # Those whose tokens can span words or punctuation.
    PreTokenizer("bloom poro-chat gpt3-finnish", (_BLOOM,)),
    PreTokenizer("viking", (_BLOOM, DIGIT)),
    PreTokenizer("superbpe", (r"\p{N}+", "(?=(?:[0-9]{3})+(?![0-9]))")),
    PreTokenizer("zonos3", (r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
)
PRE_TOKENIZERS = {name: each for each in _PRE_TOKENIZERS for name in each.names.split()}
