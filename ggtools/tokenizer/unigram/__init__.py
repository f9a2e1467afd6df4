"""Unigram: the likeliest way to cut a text into scored pieces."""
