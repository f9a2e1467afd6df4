"""Convert, quantize, verify and inspect GGUF and safetensors models.

Every command of the `ggtools` program is a function here. They are imported on first
use, so that a small job does not pay for the start-up of a large one.

Bad input, or a failed read or write, raises `GGToolsError`. The functions' examples run in a
checkout, where `mini.gguf` is `samples/mini-llama` converted to q4_k_m.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ggtools.errors import GGToolsError

if TYPE_CHECKING:
    from ggtools.conversion.writing import VerificationError
    from ggtools.ops.arrays import dequantize, quantize
    from ggtools.ops.calibrate import calibrate
    from ggtools.ops.check import check
    from ggtools.ops.convert import convert
    from ggtools.ops.diff import diff
    from ggtools.ops.dump import dump, read_key
    from ggtools.ops.edit import edit
    from ggtools.ops.export import export
    from ggtools.ops.generate import generate
    from ggtools.ops.modelfile import modelfile
    from ggtools.ops.release import release
    from ggtools.ops.repair import repair
    from ggtools.ops.size import size
    from ggtools.ops.split import merge, split
    from ggtools.ops.tensors import open, read, save
    from ggtools.ops.verify import rank, verify

__version__ = "0.1.0"
__all__ = [
    "GGToolsError",
    "VerificationError",
    "calibrate",
    "check",
    "convert",
    "dequantize",
    "diff",
    "dump",
    "edit",
    "export",
    "generate",
    "merge",
    "modelfile",
    "open",
    "quantize",
    "rank",
    "read",
    "read_key",
    "release",
    "repair",
    "save",
    "size",
    "split",
    "verify",
]

_MODULE_OF = {
    "VerificationError": "conversion.writing",
    "calibrate": "ops.calibrate",
    "check": "ops.check",
    "convert": "ops.convert",
    "dequantize": "ops.arrays",
    "diff": "ops.diff",
    "dump": "ops.dump",
    "edit": "ops.edit",
    "export": "ops.export",
    "generate": "ops.generate",
    "merge": "ops.split",
    "modelfile": "ops.modelfile",
    "open": "ops.tensors",
    "quantize": "ops.arrays",
    "rank": "ops.verify",
    "read": "ops.tensors",
    "read_key": "ops.dump",
    "release": "ops.release",
    "repair": "ops.repair",
    "save": "ops.tensors",
    "size": "ops.size",
    "split": "ops.split",
    "verify": "ops.verify",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'ggtools' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ggtools.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
