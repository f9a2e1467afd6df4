"""torch's tensors, read a few items at a time from whichever device holds them."""

import math
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggtools.dtypes import DTYPES, TORCH_NAMES
from ggtools.errors import GGToolsError
from ggtools.tensors import Shape

SAVE_INSTEAD = "Save it with save_pretrained, and name the folder"

_DTYPES = {theirs: DTYPES[ours] for ours, theirs in TORCH_NAMES.items()}
_PLAIN_CLASSES = ("Tensor", "Parameter", "Params4bit", "Int8Params")
"""Those whose memory holds just what their shape and type say. The last two are bitsandbytes'."""
_DEVICE = threading.Lock()
"""Not every backend of torch can be called from several threads."""


def loaded_torch() -> Any:
    return sys.modules["torch"]


def is_a(value: object, class_name: str) -> bool:
    """isinstance, for a class of a library that is never imported."""
    return any(each.__name__ == class_name for each in type(value).__mro__)


def check_readable(name: str, tensor: Any) -> None:
    kind = type(tensor).__name__
    if kind in ("DTensor", "FlatParameter") or hasattr(tensor, "ds_id"):  # DeepSpeed's ZeRO-3
        raise GGToolsError(f"the model's {name} is sharded across processes. {SAVE_INSTEAD}")
    if kind not in _PLAIN_CLASSES or tensor.layout != loaded_torch().strided:
        raise GGToolsError(f"the model's {name} is not a plain, dense tensor. {SAVE_INSTEAD}")
    if tensor.is_meta:
        raise GGToolsError(
            f"the model's {name} is on the meta device: it was offloaded, or never loaded. Load "
            "the model without offloading, or save it with save_pretrained and name the folder"
        )


class TorchItems:
    def __init__(self, name: str, tensor: Any) -> None:
        check_readable(name, tensor)
        type_name = str(tensor.dtype).removeprefix("torch.")
        if type_name not in _DTYPES:
            raise GGToolsError(f"the model's {name} has the type {type_name}. {SAVE_INSTEAD}")
        self.dtype = _DTYPES[type_name]
        self.shape: Shape = tuple(tensor.shape)
        # NumPy has no bfloat16, so the items are read as integers of their size.
        integers = tensor.data.view(getattr(loaded_torch(), f"int{8 * self.dtype.size}"))
        self._slices = integers if self.shape else integers[None]
        self._slice_size = math.prod(self.shape[1:])

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        first, skipped = divmod(start, self._slice_size)
        with _DEVICE:
            # Flattening copies nothing, or only these slices if the tensor is not contiguous.
            flat = self._slices[first : -(-stop // self._slice_size)].reshape(-1)
            items = flat[skipped : skipped + stop - start].cpu().numpy()
        return np.ascontiguousarray(items).view(np.uint8)
