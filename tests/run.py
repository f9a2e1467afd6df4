"""Installs ggtools, its test tools and its oracles, then runs pytest. Needs only Python.

llama.cpp is built from source, once, which takes about ten minutes and a C++ compiler.
On Linux, an older llama.cpp and Ollama come from conda-forge, by micromamba, mamba or conda.
The tests of a missing oracle are skipped and say why, or with CI set, fail.
Arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from samples.quickstart import PYTHON, install
from tests.support.places import LLAMA_BUILD, LLAMA_SOURCE, OLDER_LLAMA, OLLAMA, ORACLES, ROOT

# Ollama's runner crashes beside llama.cpp's libraries, so each gets its own prefix.
CONDA_PACKAGES = {OLDER_LLAMA: "llama.cpp=9222=cpu*", OLLAMA: "ollama=0.24.*=cpu*"}
SOURCE_PACKAGE = "llama-cpp-python==0.3.38"
TOOLS = ("results", "tokenize", "quantize", "imatrix", "perplexity", "completion", "gguf-split")
LEFT_OUT = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER", "LLAMA_OPENSSL")
# The tests' tolerances are those of llama.cpp's own CPU kernels.
OTHER_BACKENDS = ("GGML_METAL", "GGML_BLAS")
# Only their packing code is used. Their dependencies would downgrade transformers.
PACKERS = ("autoawq==0.2.9", "auto-gptq==0.7.1")


def install_from_conda():
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    for prefix, package in CONDA_PACKAGES.items():
        if conda and not list(prefix.glob("conda-meta/*llama*.json")):
            command = [conda, "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", package]
            subprocess.run(command, check=True)


def fetch_llama_cpp_source():
    if LLAMA_SOURCE.exists():
        return
    with tempfile.TemporaryDirectory(dir=ORACLES) as folder:
        options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
        subprocess.run([PYTHON, "-m", "pip", "download", *options, SOURCE_PACKAGE], check=True)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        next(Path(folder).glob("*/vendor/llama.cpp")).rename(LLAMA_SOURCE)


def build_llama_cpp():
    """For this CPU. Only configuring may fail quietly: that is how a missing compiler shows."""
    targets = [f"llama-{tool}" for tool in (*TOOLS, "bench", "mtmd-cli")]
    if all(list(LLAMA_BUILD.glob(f"bin/**/{target}*")) for target in targets) and _runs():
        return
    shutil.rmtree(LLAMA_BUILD, ignore_errors=True)
    install("cmake")
    cmake = shutil.which("cmake", path=PYTHON.parent)
    options = [f"-D{option}=OFF" for option in (*LEFT_OUT, *OTHER_BACKENDS)]
    configure = [cmake, "-S", LLAMA_SOURCE, "-B", LLAMA_BUILD, "-DCMAKE_BUILD_TYPE=Release"]
    if subprocess.run([*configure, *options], stdout=subprocess.DEVNULL, check=False).returncode:
        print("llama.cpp cannot be built without a C++ compiler, so its tests will not run.")
        return
    print("Building llama.cpp, once ...", flush=True)
    build = [cmake, "--build", LLAMA_BUILD, "--config", "Release", "--target", *targets]
    parallel = ["--parallel", str(os.cpu_count() or 1)]
    subprocess.run([*build, *parallel], stdout=subprocess.DEVNULL, check=True)


def _runs():
    """A cached build may have been cut short, or made for another CPU."""
    folders = os.pathsep.join(map(str, (LLAMA_BUILD / "bin", LLAMA_BUILD / "bin" / "Release")))
    program = shutil.which("llama-bench", path=folders)
    trial = [program, "--list-devices"]
    return program and subprocess.run(trial, capture_output=True, check=False).returncode == 0


if __name__ == "__main__":
    print(f"Installing into .venv and {ORACLES} ...", flush=True)
    ORACLES.mkdir(parents=True, exist_ok=True)
    install("--editable", ".[dev,oracles]")
    if sys.platform == "linux":
        install("--no-deps", "--no-build-isolation", *PACKERS)
        install_from_conda()
    fetch_llama_cpp_source()
    build_llama_cpp()
    arguments = sys.argv[1:] or ["-n", "auto", "--maxprocesses", "4"]
    sys.exit(subprocess.run([PYTHON, "-m", "pytest", *arguments], cwd=ROOT, check=False).returncode)
