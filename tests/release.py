"""Installs the committed tree as users would, without torch, and runs the main job.

Name some parts, or none for all. `windows` and `arm` need x86-64 Linux, micromamba, and:

    apt-get install --no-install-recommends qemu-user-static libc6-arm64-cross wine wine64 lld llvm

Their Pythons and libraries are kept in the oracles' folder, under `release`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from tests.support.places import ORACLES, ROOT, SAMPLES

KEPT = ORACLES / "release"
SAMPLE = SAMPLES / "mini-llama"
URL = f"git+{ROOT.as_uri()}"
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
EVERYWHERE = [each for each in DECLARED if ";" not in each]
INTEL_MAC = "; sys_platform == 'darwin' and platform_machine == 'x86_64'"
MAIN_JOB = ("convert", SAMPLE, "plain.gguf", "--quant", "q4_k", "--verify")
CALIBRATED_JOB = ("convert", SAMPLE, "quick.gguf", "--quant", "iq4_xs", "--calibrate", "quick")
CHECK_INSTALL = """
import importlib.util, pathlib, ggtools, ggtools.formats.hub
assert not importlib.util.find_spec("torch")
assert (pathlib.Path(ggtools.__file__).parent / "py.typed").exists()
"""
CHECK_OPEN_TARGET = """
import os, sys, ggtools
before, stages = sorted(os.listdir()), []
with open("plain.gguf", "rb") as held:
    old = held.read()
    try:
        ggtools.convert(sys.argv[1], "plain.gguf", force=True, progress=lambda *a: stages.append(a))
    except ggtools.GGToolsError as error:
        print(error)
    else:
        sys.exit("an open file was replaced")
assert not stages, "an open target was noticed only after the work"
assert open("plain.gguf", "rb").read() == old and sorted(os.listdir()) == before
"""


class Python:
    """An interpreter, which works in a new folder and starts with no compiled kernels."""

    def __init__(self, folder, *command, **variables):
        folder.mkdir(exist_ok=True)
        self.folder, self.command = folder, command
        inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        inherited.pop("OPENBLAS_CORETYPE", None)  # It names this machine's CPU.
        self.environment = inherited | {"GGTOOLS_CACHE": "kernels"} | variables

    def start(self, *arguments, output=subprocess.PIPE, **variables):
        return subprocess.Popen(
            [*self.command, *arguments],
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,  # Under wine, Python cannot write to a file that it inherits.
            stderr=subprocess.PIPE,
        )

    def run(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        printed = b"".join(process.communicate()).decode(errors="replace")
        if process.returncode:
            raise AssertionError(f"exit status {process.returncode}:\n{printed}")

    def ggtools(self, *arguments, **variables):
        self.run("-m", "ggtools", *arguments, **variables)

    def bytes_of(self, name):
        return (self.folder / name).read_bytes()


def pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--quiet"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def our_wheel(scratch):
    if not list(scratch.glob("*.whl")):
        pip("wheel", "--no-deps", "--wheel-dir", scratch, URL)
    return next(scratch.glob("*.whl"))


def installed(folder, *requirements):
    venv.create(folder, with_pip=True)
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    python = Python(folder, programs / "python")
    python.run("-m", "pip", "install", "--no-compile", *requirements)
    python.run("-m", "pip", "check")
    python.run("-c", CHECK_INSTALL)
    program = Python(folder, programs / "ggtools")
    program.run(*MAIN_JOB)
    program.run(*CALIBRATED_JOB)
    return python


def check_hub(python):
    """huggingface_hub's HTTP library, and what it retries, differ between its versions."""
    python.run("-m", "pip", "install", "--no-compile", "pytest", "hypothesis")
    tests = ROOT / "tests" / "formats" / "test_hub.py"
    python.run("-m", "pytest", "-p", "no:cacheprovider", tests, GGTOOLS_CACHE=str(KEPT / "kernels"))


def git(scratch):
    installed(scratch / "git", URL)


def wheel(scratch):
    installed(scratch / "wheel", our_wheel(scratch))


def lowest(scratch):
    oldest = [each.partition(",")[0].replace(">=", "==") for each in EVERYWHERE]
    check_hub(installed(scratch / "lowest", our_wheel(scratch), *oldest))


def transformers4(scratch):
    python = installed(scratch / "transformers4", our_wheel(scratch), "transformers>=4.57,<5")
    python.run("-c", f"import transformers as t; t.AutoTokenizer.from_pretrained({str(SAMPLE)!r})")
    check_hub(python)


def intel_mac(scratch):
    """pip takes the newest version even if it must be built, so each of those needs a wheel."""
    wanted = [each.removesuffix(INTEL_MAC) for each in DECLARED]
    trial = ["install", "--dry-run", "--ignore-installed"]
    report = json.loads(pip(*trial, "--report", "-", *wanted))
    chosen = ["{name}=={version}".format(**each["metadata"]) for each in report["install"]]
    target = ["--target", scratch / "mac", "--platform", "macosx_13_0_x86_64"]
    pip(*trial, *target, "--only-binary=:all:", "--no-deps", *chosen)


def foreign_python(platform, packages, libraries, pip_options, finish=lambda prefix: None):
    """Another platform's Python with our dependencies. It is made again when they change."""
    prefix, recipe = KEPT / platform, repr((packages, pip_options, EVERYWHERE))
    stamp = prefix / "recipe.txt"
    if stamp.exists() and stamp.read_text() == recipe:
        return prefix
    shutil.rmtree(prefix, ignore_errors=True)
    create = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", "--no-pyc"]
    environment = os.environ | {"CONDA_OVERRIDE_GLIBC": "2.36"}
    subprocess.run([*create, "--platform", platform, *packages], env=environment, check=True)
    options = [
        "--no-compile",
        "--only-binary=:all:",
        "--upgrade",
        "--no-warn-conflicts",
        *pip_options,
    ]
    pip("install", "--target", prefix / libraries, *options, *EVERYWHERE)
    finish(prefix)
    stamp.write_text(recipe)
    return prefix


def unpacked(scratch):
    shutil.unpack_archive(our_wheel(scratch), scratch / "unpacked", "zip")
    return scratch / "unpacked"


def check_main_job(python, scratch, most_differing=0):
    """The file verifies, and is the one that the Python running this script makes."""
    native = Python(scratch / "native", sys.executable, PYTHONPATH=str(unpacked(scratch)))
    if not (native.folder / "plain.gguf").exists():
        native.ggtools(*MAIN_JOB)
    python.ggtools(*MAIN_JOB)
    pairs = zip(python.bytes_of("plain.gguf"), native.bytes_of("plain.gguf"), strict=True)
    differing = sum(theirs != ours for theirs, ours in pairs)
    print(f"{python.folder.name}: {differing} bytes differ from this machine's")
    assert differing <= most_differing


def arm(scratch):
    tags = [f"--platform=manylinux{each}_aarch64" for each in ("_2_28", "_2_27", "_2_17", "2014")]
    prefix = foreign_python(
        "linux-aarch64",
        ["python=3.11", "libstdcxx", "libgomp"],
        "lib/python3.11/site-packages",
        ["--python-version=3.11", *tags],
    )
    qemu = ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    program = prefix / "bin" / "python3.11"
    python = Python(scratch / "arm", *qemu, program, PYTHONPATH=str(unpacked(scratch)))
    # LLVM may fuse other multiplications and additions for another CPU, which tips a few ties.
    check_main_job(python, scratch, most_differing=500)


def wine_variables(prefix):
    return {
        "WINEPREFIX": str(prefix / "wine"),
        "WINEARCH": "win64",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n;winedbg.exe=d",  # Microsoft's C runtime.
        "WINEPATH": f"Z:{prefix};Z:{prefix}/Library/bin".replace("/", "\\"),
    }


def prepare_wine(prefix):
    """Debian's wine lacks WMI, and the ProcessPrng that Rust's libraries call."""
    (prefix / "DLLs" / "_wmi.pyd").unlink()
    setup = wine_variables(prefix) | {"WINEDLLOVERRIDES": "mscoree,mshtml="}
    forward = ["/export:ProcessPrng=advapi32.SystemFunction036", "/out:bcryptprimitives.dll"]
    for command in (
        ["llvm-mc", "-triple", "x86_64-windows", "-filetype=obj", os.devnull, "-o", "empty.obj"],
        ["lld-link", "/dll", "/noentry", "/machine:x64", "empty.obj", *forward],
        ["wine", "reg", "add", r"HKCU\Software\Wine", "/v", "Version", "/d", "win10", "/f"],
    ):
        subprocess.run(command, cwd=prefix, env=os.environ | setup, check=True)


def check_rewriting(python):
    python.ggtools("split", "plain.gguf", "part.gguf", "--max-size", "400KB")
    python.ggtools("split", "plain.gguf", "part.gguf", "--max-size", "300KB", "--force")
    python.ggtools("merge", min(python.folder.glob("part-*")).name, "whole.gguf")
    assert python.bytes_of("whole.gguf") == python.bytes_of("plain.gguf")
    python.ggtools("edit", "whole.gguf", "--in-place", "--set", "general.name=Renamed")
    assert b"Renamed" in python.bytes_of("whole.gguf")


def check_written_once(python):
    """Linux adds what a finished child wrote to our own count."""

    def written():
        return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])

    costs = []
    for quant in ("f32", "f32", "bf16"):  # The first run compiles the kernel.
        before = written()
        python.ggtools("convert", SAMPLE, f"{quant}.gguf", "--quant", quant, "--force")
        costs.append(written() - before)
    extra = len(python.bytes_of("f32.gguf")) - len(python.bytes_of("bf16.gguf"))
    times = (costs[1] - costs[2]) / extra
    assert 0.7 < times < 1.3, f"each byte was written {times:.1f} times"


def check_closed_pipe(python):
    reading, writing = os.pipe()
    os.close(reading)
    process = python.start("-m", "ggtools", "dump", "plain.gguf", output=writing)
    os.close(writing)
    complaint = process.communicate()[1].decode(errors="replace")
    assert (process.returncode, complaint) == (141, ""), (process.returncode, complaint)


def windows(scratch):
    options = ["--python-version=3.12", "--platform=win_amd64", "colorama"]
    prefix = foreign_python("win-64", ["python=3.12"], "Lib/site-packages", options, prepare_wine)
    variables = wine_variables(prefix) | {"PYTHONPATH": f"Z:{unpacked(scratch)}"}
    python = Python(scratch / "windows", "wine", prefix / "python.exe", **variables)
    check_main_job(python, scratch)
    python.ggtools(*CALIBRATED_JOB, NUMBA_DISABLE_JIT="1")  # So a second process compiles.
    check_rewriting(python)
    check_written_once(python)
    python.run("-c", CHECK_OPEN_TARGET, SAMPLE)
    check_closed_pipe(python)


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (git, wheel, lowest, transformers4, intel_mac, windows, arm)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}; use {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            PARTS[name](Path(folder))
            print(f"{name}: passed", flush=True)
