"""`--set` and `--chat-template`, for the commands that convert."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ggtools.conversion.identity import NAME
from ggtools.files import LocalFile, StrPath
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.tensors import widened
from ggtools.tokenizer.convert.to_gguf import renamed


@dataclass(frozen=True)
class Overrides:
    settings: Mapping[str, object]
    templates: Mapping[str, str]
    inputs: list[Path]
    """The files that it reads, which no output may replace."""

    @classmethod
    def read(
        cls, settings: Mapping[str, object] | None, chat_template: StrPath | None
    ) -> "Overrides":
        if chat_template is None:
            return cls(settings or {}, {}, [])
        from ggtools.editing.templates import read_template_file

        templates = read_template_file(LocalFile.at(chat_template))
        return cls(settings or {}, templates, [Path(chat_template)])

    def keys_for(self, model: Checkpoint, notes: list[str]) -> Metadata:
        """What `edit` would write. Notes tell of any harm."""
        if not (self.settings or self.templates):
            return {}
        # Editing brings in the forward pass, to see that the model still loads.
        from ggtools.editing.gguf import new_problems, with_edited_keys
        from ggtools.editing.request import Request

        edited = with_edited_keys(model, Request(self.settings, (), self.templates)).metadata
        keys = {key: value for key, value in edited.items() if value is not model.metadata.get(key)}
        if isinstance(name := keys.get(NAME), str):
            keys[NAME] = renamed(str(model.get(NAME, "")), name)
            if keys[NAME] != name:
                notes.append(f"{NAME} is {keys[NAME]!r}, since llama.cpp tokenizes by it")
        floats = {name: widened(tensor) for name, tensor in model.tensors.items()}
        before = replace(model, tensors=floats, files=())  # Norms will be F32 in the file.
        notes += new_problems(before, replace(before, metadata=model.metadata | keys))
        return keys
