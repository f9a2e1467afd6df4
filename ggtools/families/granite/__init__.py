"""Granite: a plain decoder with four multipliers."""
