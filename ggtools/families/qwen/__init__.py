"""Qwen2, Qwen3, and Qwen3.5, which has gated linear attention between its full layers."""
