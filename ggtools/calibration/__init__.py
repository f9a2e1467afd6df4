"""Finds out which errors matter, and spends the bits and the rounding accordingly."""
