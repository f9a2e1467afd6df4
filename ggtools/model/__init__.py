"""A NumPy forward pass, and two independent ways to build a model for it.

`from_hf` knows what transformers knows, and `from_gguf` what llama.cpp knows. Both give
a tree of the same parts, which can be run, or compared part by part.
"""
