"""Sizes as users write them."""

import pytest

import ggtools
from ggtools.units import parse_size


def test_sizes_are_decimal_unless_written_as_binary():
    assert [parse_size(each) for each in ("2GB", "1.5 gib", "900MB", "3MiB", "4k", 7)] == [
        2 * 10**9,
        3 << 29,
        9 * 10**8,
        3 << 20,
        4000,
        7,
    ]
    for bad in ("", "-1GB", "0", "2 bananas", "nan"):
        with pytest.raises(ggtools.GGToolsError):
            parse_size(bad)
