"""A release of an embedder or a reranker has its own figures and its own command."""

import pytest

import ggtools


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("bert", ["feature-extraction", "least cosine", "--embeddings"]),
        ("bert-scores", ["text-ranking", "same order", "--reranking"]),
    ],
)
def test_the_card_fits_the_task(made, case, words, tmp_path):
    first = ggtools.release(made(case), tmp_path, "q8_0,q4_0")
    again = ggtools.release(made(case), tmp_path, "q8_0,q4_0")
    assert again.files[1].was_kept and again.files[1].quality == first.files[1].quality
    card = (tmp_path / "README.md").read_text("utf-8")
    assert all(word in card for word in words) and "KL" not in card
