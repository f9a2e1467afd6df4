"""`pytest --fast` runs what is quick, and leaves out the rest without being told which."""

import subprocess
import sys

from tests.support.places import ROOT

TESTS = """
import socket, subprocess, sys
import pytest
from tests.support import oracles

@pytest.mark.parametrize("case", range(5))
def test_cases(case): assert case == 0
def test_library(): assert not oracles.library("torch")
def test_program(): assert not oracles.program("llama-quantize")
def test_process(): assert not subprocess.run([sys.executable, "-V"])
def test_server():
    with socket.socket() as server: assert server.bind(("127.0.0.1", 0))
def test_no_torch(): assert "torch" not in sys.modules
""" + "".join(f"def test_{n}(): assert {n} <= 10\n" for n in range(7, 13))


def test_the_subset_picks_itself(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_made_up.py").write_text(TESTS)
    options = ["--fast", "-p", "tests.conftest", "--import-mode=importlib", "--rootdir", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert "6 passed, 4 skipped in" in done.stdout, done.stdout
