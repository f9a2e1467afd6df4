"""Where things are. This has no dependencies, so that tests/run.py can use it first."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "samples"
MINI = SAMPLES / "mini-llama"
ORACLES = Path(os.environ.get("GGTOOLS_ORACLES") or Path.home() / ".cache" / "ggtools-oracles")
LLAMA_SOURCE = ORACLES / "llama.cpp"
LLAMA_BUILD = ORACLES / "build"
OLDER_LLAMA = ORACLES / "llama"
OLLAMA = ORACLES / "ollama"
