"""Byte-level BPE, as in GPT-2: a text is split into words, whose bytes are merged."""
