"""Falcon-H1: Mamba-2 and attention side by side in every layer, and many multipliers."""
