"""Pieces of a GGUF header as bytes, for files that no writer would make."""

import struct


def text(value):
    return struct.pack("<Q", len(value)) + value


def array_key(kind, count):
    return text(b"k") + struct.pack("<IIQ", 9, kind, count)
