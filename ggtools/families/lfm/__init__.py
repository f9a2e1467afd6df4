"""LFM: short convolutions in most layers, and attention in the rest."""
