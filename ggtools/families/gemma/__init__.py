"""Gemma 1 to 4.

Before Gemma 4, norms are stored less one. Gemma 4 has per-layer embeddings, layers that share keys
and values, and optional experts.
"""
