"""Each byte as a printable letter, after unicode_byte_to_utf8_map in src/unicode.cpp."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)).difference(_PRINTABLE))
_BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE}
_BYTE_LETTERS |= {byte: chr(256 + place) for place, byte in enumerate(_UNPRINTABLE)}
_LETTER_BYTES = {letter: byte for byte, letter in _BYTE_LETTERS.items()}


def as_letters(data: bytes) -> str:
    return data.decode("latin-1").translate(_BYTE_LETTERS)


def as_bytes(letters: str) -> bytes:
    return bytes(_LETTER_BYTES.get(letter, ord("?")) for letter in letters)
