"""A model made ready to run as the GGUF that it is to become."""

from dataclasses import dataclass, replace

from ggtools.conversion import choose
from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint
from ggtools.model.network import Model
from ggtools.model.text import Encoder
from ggtools.runnable import runnable
from ggtools.tensors import Tensor, widened


@dataclass(frozen=True)
class Subject:
    checkpoint: Checkpoint
    model: Model
    tokenizer: Encoder
    tensors: dict[str, Tensor]
    """The quantizable ones."""

    @classmethod
    def of(cls, model: Checkpoint) -> "Subject":
        tensors = {name: model.tensors[name] for name in choose.quantizable(model)}
        floats = {name: widened(tensor) for name, tensor in model.tensors.items()}
        checkpoint = replace(model, tensors=floats | tensors)  # Norms must be F32.
        opened = runnable(checkpoint)
        if opened.tokenizer is None:
            raise GGToolsError("calibration needs the model's tokenizer")
        return cls(checkpoint, opened.model, opened.tokenizer, tensors)
