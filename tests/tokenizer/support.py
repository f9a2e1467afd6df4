"""What the tests of tokenizers share."""

import numpy as np

import ggtools
from ggtools.checks.tokens import HARD_TEXTS
from ggtools.formats.header import Header
from ggtools.tokenizer.runtime import RuntimeTokenizer
from tests.support import oracles
from tests.support.files import change_json, change_weights, gguf_values

HARD = "\n".join(HARD_TEXTS)
PREFIX = "tokenizer.ggml."
EMBEDDING = "model.embed_tokens.weight"


def converted(folder, out):
    """Convert, verify, and return the tokenizer's keys and the notes."""
    notes = ggtools.convert(folder, out, verify=True, force=True).notes
    keys = {key.removeprefix(PREFIX): value for key, value in gguf_values(out).items()}
    return keys, " ".join(notes)


def auto_tokenizer(folder, **options):
    return oracles.library("transformers").AutoTokenizer.from_pretrained(folder, **options)


def runtime(path):
    return RuntimeTokenizer(Header(ggtools.open(path)))


def assert_ids(out, text, expected):
    assert oracles.llama_ids(out, text) == expected
    assert runtime(out).encode(text) == expected


def resize_embedding(folder, rows):
    def resize(tensors):
        tensors[EMBEDDING] = np.resize(tensors[EMBEDDING], (rows, tensors[EMBEDDING].shape[1]))

    change_json(folder / "config.json", vocab_size=rows)
    change_weights(folder, resize)
