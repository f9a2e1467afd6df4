"""Convert, quantize, verify and inspect GGUF and safetensors models.

Every command of the `ggtools` program is a function here. They are imported on first
use, so that a small job does not pay for the start-up of a large one.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ggtools.errors import GGToolsError

if TYPE_CHECKING:
    from ggtools.ops.calibrate import calibrate
    from ggtools.ops.convert import VerificationError, convert
    from ggtools.ops.diff import diff
    from ggtools.ops.dump import dump, read_key
    from ggtools.ops.edit import edit
    from ggtools.ops.export import export
    from ggtools.ops.generate import generate
    from ggtools.ops.modelfile import modelfile
    from ggtools.ops.size import size
    from ggtools.ops.split import merge, split
    from ggtools.ops.tensors import open, read, save
    from ggtools.ops.verify import rank, verify

__version__ = "0.1.0"
__all__ = [
    "GGToolsError", "VerificationError", "calibrate", "convert", "diff", "dump", "edit", "export",
    "generate", "merge", "modelfile", "open", "rank", "read", "read_key", "save", "size", "split",
    "verify",
]  # fmt: skip

_MODULE_OF = {
    "VerificationError": "convert", "read_key": "dump", "merge": "split", "rank": "verify",
    "open": "tensors", "read": "tensors", "save": "tensors",
}  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'ggtools' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ggtools.ops.{_MODULE_OF.get(name, name)}"), name)
