"""Opens a command's source with its `--lora`, which may be an adapter's folder or a LoRA GGUF.

A GGUF's tensors have llama.cpp's names and order, so merging one takes the converter. Each opener
imports what it needs when it is called, to keep the other's out of a command's start-up.
"""

from typing import TYPE_CHECKING, Any

from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.locate import is_gguf
from ggtools.formats.projector import refuse_projector

if TYPE_CHECKING:
    from ggtools.conversion.translate import Opened
    from ggtools.runnable import Runnable


def open_model(name: StrPath, lora: StrPath | None, *more: Any, **options: Any) -> "Opened":
    """The other arguments are those of `translate.open_model`."""
    from ggtools.conversion import translate

    if lora is None or not is_gguf(lora):
        opened = translate.open_model(name, lora, *more, **options)
        if opened.gguf.get("general.type") == "adapter":
            raise GGToolsError(f"{name} is an adapter file; name its base, and pass it with --lora")
        refuse_projector(opened.gguf, "convert the model's folder with --mmproj TYPE")
        return opened
    from ggtools.conversion.adapted import with_adapter_file

    base = translate.open_model(name, None, *more, **options)
    return with_adapter_file(base, lora, keeps_types=True)


def open_runnable(
    name: StrPath, lora: StrPath | None, family: str | None, **options: Any
) -> "Runnable":
    from ggtools import runnable

    if lora is None or not is_gguf(lora):
        return runnable.open_runnable(name, lora, family, **options)
    from ggtools.conversion import adapted, translate

    base = translate.open_model(name, family=family, **options)
    opened = adapted.with_adapter_file(base, lora, keeps_types=False)
    return runnable.runnable(opened.source or opened.gguf)
