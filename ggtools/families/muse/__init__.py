"""Muse Glimmer: four norms to a layer, gated attention, and RoPE only in sliding layers."""
