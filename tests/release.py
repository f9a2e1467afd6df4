"""Installs the committed tree three ways, each afresh and without torch, and runs the main job."""

import os
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "samples" / "mini-llama"
CHECK = """
import importlib.util, pathlib, ggtools, ggtools.formats.hub
assert not importlib.util.find_spec("torch")
assert (pathlib.Path(ggtools.__file__).parent / "py.typed").exists()
"""


def try_out(folder, *requirements):
    venv.create(folder, with_pip=True)
    programs = folder / ("Scripts" if os.name == "nt" else "bin")

    def run(program, *arguments):
        environment = os.environ | {"GGTOOLS_CACHE": str(folder / "cache")}
        subprocess.run([programs / program, *arguments], cwd=folder, env=environment, check=True)

    run("python", "-m", "pip", "install", "--quiet", *requirements)
    run("python", "-c", CHECK)
    run("ggtools", "convert", SAMPLE, "plain.gguf", "--quant", "q4_k", "--verify")
    run("ggtools", "convert", SAMPLE, "quick.gguf", "--quant", "iq4_xs", "--calibrate", "quick")
    return run


if __name__ == "__main__":
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    with tempfile.TemporaryDirectory() as scratch:
        url = f"git+{ROOT.as_uri()}"
        run = try_out(Path(scratch, "git"), url)
        run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, url)
        (wheel,) = Path(scratch).glob("*.whl")
        try_out(Path(scratch, "wheel"), wheel)
        try_out(
            Path(scratch, "lowest"),
            wheel,
            *(each.partition(",")[0].replace(">=", "==") for each in declared),
        )
    print("All three installs ran the main job.")
