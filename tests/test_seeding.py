"""A property test gets the same examples whatever ran before it."""

import importlib

from hypothesis import given, settings
from hypothesis import strategies as st


def examples():
    drawn = []

    @settings(max_examples=300)
    @given(st.text())
    def draw(text):
        drawn.append(text)

    draw()
    return drawn


def test_an_import_does_not_change_the_examples(tmp_path, monkeypatch):
    before = examples()
    path = tmp_path / "literals.py"
    path.write_text(f"WORDS = {[f'word{number}' for number in range(100)]}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("literals")
    assert examples() == before
