"""Tokenizers as GGUF keys, and back. Like `arch`, this is hidden from the verifier."""
