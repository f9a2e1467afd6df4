"""Writes the commands that mend a file, quoted for a shell."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.parts import Parts
from ggtools.formats.projector import is_projector
from ggtools.pipeline.targets import in_place_target
from ggtools.quant.mixes import mix_of_file_type


def operand(name: str) -> str:
    """A name that no program takes for an option."""
    return os.path.join(os.curdir, name) if name.startswith("-") else name


def _quant_option(model: Checkpoint) -> list[str]:
    mix = mix_of_file_type(model.get("general.file_type"))
    return ["--quant", mix.name] if mix and not is_projector(model) else []


@dataclass(frozen=True)
class Fixes:
    file: str
    source: str = "SOURCE"
    """A placeholder, where it is not known."""
    options: Mapping[str, object] = field(default_factory=dict)
    """Those that say how to read the source, such as lora. None is unset."""

    @classmethod
    def from_source(cls, file: object, source: object, **options: object) -> "Fixes":
        """A source that has no name, such as a model in memory, gets the placeholder."""
        is_named = isinstance(source, str | os.PathLike)
        return cls(str(file), str(source) if is_named else cls.source, options)

    @property
    def _new_name(self) -> str:
        name = os.path.basename(self.file) if os.path.isfile(self.file) else "model"
        parts = Parts.of(name)
        return operand((parts.whole if parts else name).removesuffix(".gguf") + "-new.gguf")

    @property
    def _target(self) -> str:
        try:
            in_place_target(Path(self.file))
        except GGToolsError:
            return self._new_name
        return "--in-place" if os.path.isfile(self.file) else self._new_name

    @property
    def _source_options(self) -> list[str]:
        given = (
            (f"--{name}", str(value)) for name, value in self.options.items() if value is not None
        )
        return [word for pair in given for word in pair]

    def set(self, key: str, value: object) -> str:
        words = ["edit", operand(self.file), self._target, "--set", f"{key}={value}"]
        return shlex.join(["ggtools", *words])

    def repair(self) -> str:
        words = ["repair", operand(self.file), self._target, "--from", self.source]
        return shlex.join(["ggtools", *words, *self._source_options])

    def convert(self, model: Checkpoint | None = None) -> str:
        """To a new name: the source may be the wrong one, and the file right."""
        words = ["convert", operand(self.source), self._new_name, *self._source_options]
        if model:
            words += _quant_option(model)
            words += ["--adapter"] if model.get("general.type") == "adapter" else []
        return shlex.join(["ggtools", *words])
