"""A model made ready to run as the GGUF that it is to become."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ggtools.conversion import choose
from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.scales import folded
from ggtools.model.network import Model
from ggtools.runnable import Tokenizer, runnable
from ggtools.tensors import Tensor, widened

if TYPE_CHECKING:
    from ggtools.model.pooling import TextNetwork


@dataclass(frozen=True)
class Subject:
    checkpoint: Checkpoint
    model: "TextNetwork"
    tokenizer: Tokenizer
    tensors: dict[str, Tensor]
    """The quantizable ones."""

    def ended(self, ids: np.ndarray) -> np.ndarray:
        """An embedder's sequences end with the token that is put after every text."""
        after = self.tokenizer.after
        if not isinstance(self.model, Model) and after and ids.shape[1] > len(after):
            ids[:, -len(after) :] = after
        return ids

    @classmethod
    def of(cls, model: Checkpoint) -> "Subject":
        if len(folded(model.tensors)) < len(model.tensors):
            raise GGToolsError("its weights have scales beside them; calibrate the model's folder")
        tensors = {name: model.tensors[name] for name in choose.quantizable(model)}
        floats = {name: widened(tensor) for name, tensor in model.tensors.items()}
        checkpoint = replace(model, tensors=floats | tensors)  # Norms must be F32.
        opened = runnable(checkpoint)
        if opened.tokenizer is None:
            raise GGToolsError("calibration needs the model's tokenizer")
        return cls(checkpoint, opened.network, opened.tokenizer, tensors)
