"""Reasons to skip a test on some systems."""

import os

import pytest

posix_only = pytest.mark.skipif(
    os.name != "posix", reason="uses POSIX signals, links or resource limits"
)
