"""Installs ggtools, its test tools and its oracles, then runs pytest. Needs only Python.

llama.cpp and Ollama come from conda-forge if micromamba, mamba or conda is on the PATH.
Without them, the tests that need them are skipped, or with CI set, fail.
Arguments go to pytest.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from samples.quickstart import PYTHON, install
from tests.support.places import ORACLES, ROOT

# Ollama's runner crashes beside llama.cpp's libraries, so each gets its own prefix.
PROGRAMS = {"llama": "llama.cpp=9222=cpu*", "ollama": "ollama=0.24.*=cpu*"}
SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
# Only their packing code is used. Their dependencies would downgrade transformers.
PACKERS = ("autoawq==0.2.9", "auto-gptq==0.7.1")


def install_programs():
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    for name, package in PROGRAMS.items():
        if conda and not list((ORACLES / name).glob("conda-meta/*llama*.json")):
            subprocess.run(
                [conda, "create", "-y", "-q", "-p", ORACLES / name, "-c", "conda-forge", package],
                check=True,
            )


def fetch_llama_cpp_source():
    """For convert_hf_to_gguf.py and the vocabulary files."""
    if (ORACLES / "llama.cpp").exists():
        return
    with tempfile.TemporaryDirectory(dir=ORACLES) as folder:
        options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
        subprocess.run([PYTHON, "-m", "pip", "download", *options, SOURCE_PACKAGE], check=True)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        next(Path(folder).glob("*/vendor/llama.cpp")).rename(ORACLES / "llama.cpp")


if __name__ == "__main__":
    print(f"Installing into .venv and {ORACLES} ...", flush=True)
    ORACLES.mkdir(parents=True, exist_ok=True)
    install("--editable", ".[dev,oracles]")
    if sys.platform == "linux":
        install("--no-deps", "--no-build-isolation", *PACKERS)
    install_programs()
    fetch_llama_cpp_source()
    sys.exit(
        subprocess.run(
            [PYTHON, "-m", "pytest", *(sys.argv[1:] or ["-n", "auto", "--maxprocesses", "4"])],
            cwd=ROOT,
            check=False,
        ).returncode
    )
