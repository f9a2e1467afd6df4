"""The shortcuts of llama.cpp's side give what the plain ways do."""

import random
import subprocess
import sys

import pytest
import regex
from hypothesis import example, given
from hypothesis import strategies as st

from ggtools.checks.tokens import HARD_TEXTS
from ggtools.formats.checkpoint import Strings
from ggtools.tokenizer.byte_level.pre_tokenizers import PRE_TOKENIZERS
from ggtools.tokenizer.common.string_index import StringIndex

TEXTS = st.text("\0\1aé▁\udcff", max_size=12)
ALIKE = [f"same head {middle} same tail" for middle in "abca"]


@given(st.lists(TEXTS, max_size=12), TEXTS)
@example(ALIKE, "same head d same tail")
@example(ALIKE[:3], "\ud800")
@example(["a", "b" * 256, "c" * 65536, "d"], "b" * 255)
@example(["a\1\0\0\0\0\0\0\0b", ""], "b")
def test_an_index_finds_each_strings_first_position(texts, other):
    strings = Strings.of(texts)
    for text in [*texts, other]:
        expected = texts.index(text) if text in texts else None
        index = StringIndex(strings)
        assert index.find(text) == expected  # By a search.
        for filler in ("x", "y", "z"):
            assert filler not in index
        assert index.find(text) == expected  # From the dict that so many searches have earned.
    assert index.has_duplicates() == (len(set(texts)) < len(texts))
    assert [index.text_at(position) for position in range(len(texts))] == texts


@pytest.mark.parametrize(
    "rule", dict.fromkeys(PRE_TOKENIZERS.values()), ids=lambda r: r.names.split()[0]
)
def test_ascii_is_split_as_unicodes_categories_say(rule):
    alphabet = [*map(chr, range(128)), *"   \n'sA1" * 8]
    noise = "".join(random.Random(0).choices(alphabet, k=5_000))
    for text in (noise, *filter(str.isascii, HARD_TEXTS)):
        words = [text]
        for pattern in rule.patterns:
            words = [part for word in words for part in regex.split(f"({pattern})", word) if part]
        assert rule.split(text) == words


def test_a_short_text_decodes_no_array_and_needs_no_regex(model):
    program = """
import sys, ggtools
from ggtools.formats.checkpoint import Strings
from ggtools.formats.header import Header
from ggtools.tokenizer.runtime import RuntimeTokenizer
from ggtools.tokenizer.common import string_index

string_index._SEARCH_COST = 0  # The sample's vocabulary is so small that a dict is soon cheaper.
header = Header(ggtools.open(sys.argv[1]))
Strings.__iter__ = None
tokenizer = RuntimeTokenizer(header)
assert tokenizer.decode(tokenizer.encode("A short text.")) == "A short text."
assert "regex" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, model], check=True)
