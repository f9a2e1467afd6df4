"""What would stop llama.cpp loading a well-formed GGUF file."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ggtools.errors import GGToolsError
from ggtools.families.common.runtime import build_from_gguf
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.gguf import alignment, padded
from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.projector import is_projector
from ggtools.formats.tokens import PREFIX
from ggtools.tensors import Stored
from ggtools.tokenizer.runtime import (
    RuntimeTokenizer,
    has_tokenizer,
    knows_pre_tokenizer,
    takes_pre_tokenizer,
)

if TYPE_CHECKING:
    from ggtools.model.pooling import TextNetwork

REFUSED = "llama.cpp would not load the file: "
# load_tensors in src/llama-model.cpp takes these in every architecture.
_SCALES = (".scale", ".input_scale", ".k_scale", ".v_scale")
_LONGEST_NAME = 63  # GGML_MAX_NAME in ggml.h, less the terminator.


def container_problems(checkpoint: Checkpoint) -> list[str]:
    """What the format allows, but llama.cpp's reader does not."""
    problems = [
        f"key {k} nests arrays" for k, v in checkpoint.metadata.items() if isinstance(v, list)
    ]
    for name in checkpoint.tensors:
        if len(name.encode(errors="replace")) > _LONGEST_NAME:
            problems.append(f"the name {name} is over {_LONGEST_NAME} bytes")
    stored = [(name, t) for name, t in checkpoint.tensors.items() if isinstance(t, Stored)]
    for (_, first), (name, second) in itertools.pairwise(stored if checkpoint.files else ()):
        end = padded(first.offset + first.nbytes, alignment(checkpoint.metadata))
        if first.file is second.file and second.offset != end:
            return [*problems, f"tensor {name} does not directly follow the one listed before it"]
    return problems


def build_unless_scaled(checkpoint: Checkpoint) -> "TextNetwork | None":
    """None if llama.cpp loads it with scale tensors, as NVFP4 files have, that our graphs lack."""
    try:
        return build_from_gguf(checkpoint)
    except UnloadableError:
        tensors = {n: each for n, each in checkpoint.tensors.items() if not n.endswith(_SCALES)}
        with contextlib.suppress(UnloadableError):
            build_from_gguf(replace(checkpoint, tensors=tensors))
            return None
        raise


def check_pre_tokenizer(header: Header) -> None:
    name = header.text(PREFIX + "pre", "")
    if takes_pre_tokenizer(header) and not knows_pre_tokenizer(name):
        raise header.error(PREFIX + "pre", f"is {name!r}, a pre-tokenizer that it does not know")


def _check_tokenizer(checkpoint: Checkpoint) -> None:
    header = Header(checkpoint)
    if has_tokenizer(header):
        check_pre_tokenizer(header)
        RuntimeTokenizer(header)


def check_projector(checkpoint: Checkpoint) -> None:
    from ggtools.families.common.vision.runtime import (
        projector_graph,
    )  # Most files are text models.

    if not checkpoint.get("clip.has_audio_encoder") or checkpoint.get("clip.has_vision_encoder"):
        projector_graph(checkpoint).tower()


def load_problems(checkpoint: Checkpoint) -> list[str]:
    """Warnings for the user. A file that does not claim to be a model gets none."""
    checks: list[Callable[[Checkpoint], object]] = [build_unless_scaled, _check_tokenizer]
    if is_projector(checkpoint):
        checks = [check_projector]
    elif checkpoint.get("general.type", "model") != "model":
        return []
    problems = container_problems(checkpoint)
    for check in checks:
        try:
            check(checkpoint)
        except UnloadableError as error:
            problems.append(str(error))
        except GGToolsError:
            pass  # An architecture or a tokenizer that we cannot judge.
    return [f"llama.cpp would not load this: {each}" for each in dict.fromkeys(problems)]
