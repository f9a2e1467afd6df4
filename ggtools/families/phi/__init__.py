"""Phi-3, whose projections are fused, and stay so in GGUF."""
