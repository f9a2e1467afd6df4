"""Installs ggtools into .venv, then converts and verifies the sample. Needs only Python."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(*arguments: str) -> None:
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT, check=True)


if __name__ == "__main__":
    print("Installing ggtools into .venv ...", flush=True)
    install("--editable", ".")
    with tempfile.TemporaryDirectory() as folder:
        arguments = [
            "convert",
            str(ROOT / "samples" / "mini-llama"),
            "mini.gguf",
            "--quant",
            "q4_k",
            "--verify",
        ]
        print("ggtools", *arguments, flush=True)
        command = [PYTHON, "-m", "ggtools", *arguments]
        if status := subprocess.run(command, cwd=folder, check=False).returncode:
            sys.exit(status)
    print(
        "\nThe sample's weights are random, so no token is much likelier than the next, and the\n"
        "top token often changes. A trained model keeps it about nine times in ten at q4_k."
    )
