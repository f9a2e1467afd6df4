"""Tokenizers as GGUF keys, and back. This is hidden from the verifier."""
