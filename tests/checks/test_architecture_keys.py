"""Sweeps llama.cpp's own list of keys: whenever its logits or its loading change, verify fails."""

import os
import re

import numpy as np
import pytest

import ggtools
from ggtools.formats.checkpoint import Strings
from tests.support import oracles
from tests.support.families import CASES, save_model

TEXT = "The river rises in 1066, and they'll say: def f(x): return x * 2. It is not the end"
ARCHITECTURES = [
    case
    for case in CASES
    if not case.startswith(("llama-", "phi3-"))
    and case not in ("mistral", "ministral", "granite-moe", "glm4-moe-lite")
]
_SOURCE_FILES = {
    "gpt-oss": "openai-moe",
    "glm4moe": "glm4-moe",
    "granitemoe": "granite-moe",
    "granitehybrid": "granite-hybrid",
    "nemotron_h": "nemotron-h",
    "nemotron_h_moe": "nemotron-h",
}
_SMALL = {"hidden_size": 64, "intermediate_size": 64}
_UNKNOWN_TYPE = np.int16(1), np.array([1], np.int16)
"""No key has either, so llama.cpp names each key that it reads, as a scalar or as an array."""


def llama_cpp_keys(architecture, every):
    """But for the tokenizer's and the sampler's, which have a sweep of their own.

    Unless `every`, only those that the architecture's own source file names, and those of windows.
    """
    folder = oracles.llama_cpp_source() / "src"
    names = dict(
        re.findall(r'(LLM_KV_\w+),\s*"(.+?)"', (folder / "llama-arch.cpp").read_text("utf-8"))
    )
    assert len(names) > 300
    if not every:
        stem = _SOURCE_FILES.get(architecture, architecture)
        own = set(re.findall(r"LLM_KV_\w+", (folder / "models" / f"{stem}.cpp").read_text("utf-8")))
        names = {k: name for k, name in names.items() if k in own or re.search("_SWA|WINDOW", k)}
    apart = ("tokenizer.", "general.sampling.", "general.architecture", "general.align", "split.")
    return [
        name.replace("%s", architecture) for name in names.values() if not name.startswith(apart)
    ]


class Subject:
    def __init__(self, folder, path):
        self.folder, self.path = folder, path
        self.model = ggtools.open(
            ggtools.convert(folder, path.with_name("a.gguf"), "f32").files[0].path
        )
        self.architecture = self.model.get("general.architecture")
        self.logits = self.run({})

    def run(self, changes):
        """llama.cpp's logits with these keys changed or, if None, removed; or its complaint."""
        keys = {k: v for k, v in (self.model.metadata | changes).items() if v is not None}
        self.path.unlink(missing_ok=True)
        ggtools.save(self.path, self.model.tensors, keys)
        try:
            return oracles.llama_logits(self.path, TEXT)[1]
        except AssertionError as error:
            return str(error)

    def differs(self, changes):
        logits = self.run(changes)
        return isinstance(logits, str) or not np.allclose(logits, self.logits, atol=1e-4)

    def keys_read(self, keys):
        """Those that change something when they have an unknown type, found by halving."""
        if not any(self.differs(dict.fromkeys(keys, value)) for value in _UNKNOWN_TYPE):
            return []
        half = len(keys) // 2
        return self.keys_read(keys[:half]) + self.keys_read(keys[half:]) if half else keys


def other_values(value, layers):
    if value is None:
        numbers = np.uint32(0), np.uint32(1), np.uint32(2), np.uint32(16), np.float32(0.5)
        arrays = np.arange(layers, dtype=np.int32) % 2, Strings.of(["a"])
        return [*numbers, np.float32(300), np.True_, np.False_, "yarn", "ytxz", "relu", *arrays]
    if isinstance(value, np.ndarray):
        return [None, value[::-1].copy(), value[:1], np.roll(value, 1), np.zeros_like(value)]
    if isinstance(value, str):
        return [None, "none", "linear"]
    uneven = np.array([value] * (layers - 1) + [1], np.int32)
    return [None, value * 0, value * 2, value + 1, uneven]


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_no_key_that_llama_cpp_reads_goes_unread(case, tmp_path, out):
    subject = Subject(save_model(tmp_path / "model", case, **_SMALL), out)
    metadata, layers = (
        subject.model.metadata,
        subject.model.get(f"{subject.architecture}.block_count"),
    )
    # The keys that all architectures read take half a minute for each.
    every = case == "mixtral" or bool(os.environ.get("GGTOOLS_SWEEP_ALL"))
    keys = llama_cpp_keys(subject.architecture, every)
    present = [key for key in keys if key in metadata]
    read = present + subject.keys_read([key for key in keys if key not in metadata])
    assert not every or f"{subject.architecture}.attention.causal" in read
    passed, changed = [], 0
    for key in read:
        for value in [*_UNKNOWN_TYPE, *other_values(metadata.get(key), layers)]:
            if subject.differs({key: value}):
                changed += 1
                if ggtools.verify(subject.folder, subject.path).ok:
                    passed.append((key, value))
    assert changed > (100 if every else 3)
    assert not passed
