"""A model and its tokenizer, ready for the forward pass, from a folder or a GGUF file."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from ggtools.errors import GGToolsError
from ggtools.families.common.runtime import build_from_gguf
from ggtools.families.common.source import build_from_source
from ggtools.families.loading import load_source, refuse_family_for_file
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.formats.header import Header
from ggtools.formats.locate import locate, read_single_model
from ggtools.model.network import Model
from ggtools.source.loading import Source
from ggtools.source.purpose import assumption, refuse_task_for_file
from ggtools.tokenizer.runtime import RuntimeTokenizer, has_tokenizer
from ggtools.tokenizer.source import NoTokenizerError, SourceEncoder, read_tokenizer

if TYPE_CHECKING:
    from ggtools.model.pooling import TextNetwork

Tokenizer: TypeAlias = SourceEncoder | RuntimeTokenizer


@dataclass(frozen=True)
class Runnable:
    network: "TextNetwork"
    origin: Source | Checkpoint

    @property
    def model(self) -> Model:
        if not isinstance(self.network, Model):
            raise GGToolsError("this is an embedding model or a reranker, which writes no text")
        return self.network

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        origin = self.origin
        if isinstance(origin, Checkpoint):
            header = Header(origin)
            return RuntimeTokenizer(header) if has_tokenizer(header) else None
        try:
            return SourceEncoder(read_tokenizer(origin.folder, origin.config, origin.adapter))
        except NoTokenizerError:
            return None

    @property
    def assumptions(self) -> list[str]:
        """What the user said of the source, and nothing has checked."""
        return [] if isinstance(self.origin, Checkpoint) else assumption(self.origin.config)

    @property
    def guesses_pooling(self) -> bool:
        task = None if isinstance(self.origin, Checkpoint) else self.origin.config.task
        return task is not None and task.is_guessed

    def base_model(self) -> "TextNetwork | None":
        """The model before its adapter, if it has one. A weight that the adapter adds stays."""
        origin = self.origin
        if isinstance(origin, Checkpoint) or origin.adapter is None:
            return None
        before = origin.base_tensors
        tensors = {
            name: before[name] if name in before and before[name].shape == tensor.shape else tensor
            for name, tensor in origin.tensors.items()
        }
        return build_from_source(origin.config, tensors)


def runnable(origin: Source | Checkpoint) -> Runnable:
    if isinstance(origin, Checkpoint):
        return Runnable(build_from_gguf(origin), origin)
    return Runnable(build_from_source(origin.config, origin.tensors), origin)


def open_runnable(
    name: StrPath, lora: StrPath | None = None, family: str | None = None, task: str | None = None
) -> Runnable:
    place = locate(name)
    if isinstance(place, Folder):
        return runnable(load_source(place, lora, family=family, task=task))
    refuse_task_for_file(place, task)
    refuse_family_for_file(place, family)
    if lora is not None:
        raise GGToolsError(f"{place} is a file; --lora needs the model's folder")
    return runnable(read_single_model(place))
