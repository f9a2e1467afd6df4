"""Tokenizers: what transformers does, how that converts, and what llama.cpp does.

`source`, `convert` and `runtime` do the work that every kind of tokenizer shares. Each kind is a
folder with a module of each of those names, built on the module of that name in `common`.
"""
