"""Which of a folder's other files go with its weights into a new folder."""

import json
import os
import re
from pathlib import Path, PurePosixPath

from ggtools.errors import listing
from ggtools.files import MAX_TEXT_BYTES
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import TEMPLATES_FOLDER, Folder, LocalFolder
from ggtools.pipeline.plan import Output
from ggtools.tokenizer.source.files import VOCABULARY_FILES
from ggtools.tokenizer.source.templates import read_templates

_MODULE_FOLDER = re.compile(r"\d+_\w+")
"""Of sentence-transformers."""
_REPLACED = re.compile(
    r"\..*|(adapter_|quantize_|quantization_|hf_quant_)?config\.json|adapter_model\..*"
    r"|(\d+_)?adapters\.safetensors|.*\.index\.json"
)
"""Hidden files, and those that the new weights and config.json take the place of."""
_OUTDATED = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|tflite|npz|pkl)"
    r"|trainer_state\.json"
)
"""Other copies of the old weights, and a trainer's state."""
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = {
    *VOCABULARY_FILES,
    _TOKENIZER_CONFIG,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
}
_TEMPLATE_FILE = re.compile(rf"chat_template\.(jinja|json)|{TEMPLATES_FOLDER}/.*")
_CARD = "README.md"


def _names(folder: Folder) -> list[str]:
    """With the files of its modules, which a local folder does not list."""
    if not isinstance(folder, LocalFolder):
        return folder.names
    modules = [
        n for n in folder.names if _MODULE_FOLDER.fullmatch(n) and (folder.path / n).is_dir()
    ]
    inner = [f"{name}/{file}" for name in modules for file in os.listdir(folder.path / name)]
    return [name for name in folder.names if name not in (*modules, TEMPLATES_FOLDER)] + inner


def _is_carried(folder: Folder, name: str) -> bool:
    parent, _, file = name.rpartition("/")
    if isinstance(folder, LocalFolder) and not (folder.path / name).is_file():
        return False
    if _MODULE_FOLDER.fullmatch(parent):
        is_wanted = file == "model.safetensors" or not _OUTDATED.fullmatch(file.lower())
    else:
        is_wanted = parent in ("", TEMPLATES_FOLDER) and not _OUTDATED.fullmatch(file.lower())
    return is_wanted and folder.open(name).size <= MAX_TEXT_BYTES


def _contents(folder: Folder) -> tuple[dict[str, bytes], list[str]]:
    """The files to carry, and the names of the rest."""
    contents = {}
    left_out = []
    for name in _names(folder):
        if _REPLACED.fullmatch(name.lower()):
            continue
        if _is_carried(folder, name):
            file = folder.open(name)
            contents[name] = file.read(0, file.size).tobytes()
        else:
            left_out.append(PurePosixPath(name).parts[0])
    return contents, left_out


def _with_adapters_own(
    files: dict[str, bytes], model: Folder, adapter: Folder, notes: list[str]
) -> dict[str, bytes]:
    """Whatever part of a tokenizer an adapter brings comes first, as in a conversion."""
    own = _contents(adapter)[0]
    own.pop(_CARD, None)
    if _CARD in files:
        notes.append(f"{_CARD} is still the card of the base model")
    if not any(name in _TOKENIZER_FILES or _TEMPLATE_FILE.fullmatch(name) for name in own):
        return files | own

    settings = adapter.json(_TOKENIZER_CONFIG)
    if any(name in adapter for name in VOCABULARY_FILES):
        files = {name: data for name, data in files.items() if name.lower() not in _TOKENIZER_FILES}
    else:
        settings = model.json(_TOKENIZER_CONFIG) | settings
    files = {name: data for name, data in (files | own).items() if not _TEMPLATE_FILE.match(name)}
    settings.pop("chat_template", None)
    files[_TOKENIZER_CONFIG] = (json.dumps(settings, indent=2) + "\n").encode()
    for key, text in read_templates(model, adapter, notes).items():
        name = "chat_template" if key == "default" else f"{TEMPLATES_FOLDER}/{_file_name(key)}"
        files[f"{name}.jinja"] = text.encode("utf-8", "replace")
    return files


def _file_name(template: str) -> str:
    """A template's name comes from the model, and must not lead out of the folder."""
    return re.sub(r"[^\w -]", "_", template)


def carried_files(
    model: Folder, adapter: Folder | None, weights: Checkpoint, folder: Path, notes: list[str]
) -> list[Output]:
    """All but config.json."""
    files, left_out = _contents(model)
    shards = {Path(file.name).name for file in weights.files}
    if left_out := [name for name in dict.fromkeys(left_out) if name not in shards]:
        notes.append(f"not copied: {listing(left_out)}")
    if adapter is not None:
        files = _with_adapters_own(files, model, adapter, notes)
    return [Output(folder / name, data, len(data)) for name, data in files.items()]
