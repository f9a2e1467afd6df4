"""Granite: a plain decoder with four multipliers, and its kin with experts or Mamba-2."""
