"""Compares a GGUF file with its source, knowing nothing of how it was converted."""
