"""Nemotron-H: each layer is one of Mamba-2, attention, a feed-forward layer or experts."""
