"""Finds the model in what a trainer left: a run's checkpoints, or an adapter without its base."""

import os
import re
from pathlib import PureWindowsPath
from urllib.parse import quote

from ggtools.arguments import Module, Pretrained
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.folder import Folder, LocalFolder, has_weights
from ggtools.formats.locate import locate
from ggtools.source import lora
from ggtools.source.settings import Settings

_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")  # get_last_checkpoint in trainer_utils.py
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")


def _checkpoints(run: LocalFolder) -> list[str]:
    """In order of step. A Trainer writes its state last, so one without it may be unfinished."""
    matches = filter(None, map(_CHECKPOINT.fullmatch, run.names))
    steps = {match[0]: int(match[1]) for match in matches if (run.path / match[0]).is_dir()}
    finished = [name for name in steps if f"{name}/{_STATE}" in run]
    return sorted(finished or steps, key=steps.__getitem__)


def chosen_checkpoint(folder: Folder, notes: list[str]) -> Folder:
    """The folder itself, unless it is a Trainer's run that saved no final model."""
    if not isinstance(folder, LocalFolder) or not (checkpoints := _checkpoints(folder)):
        return folder
    if has_weights(folder) or any(name in folder for name in _ADAPTER_WEIGHTS):
        return folder
    stated = folder.json(f"{checkpoints[-1]}/{_STATE}").get("best_model_checkpoint")
    best = PureWindowsPath(str(stated or "")).name  # The run may have moved, even from Windows.
    if best in checkpoints:
        name = best
        notes.append(f"{folder} is a training run; its best checkpoint is used: {name}")
    else:
        name = checkpoints[-1]
        gone = f", since its best, {best}, is gone" if best else ""
        notes.append(f"{folder} is a training run; its last checkpoint is used: {name}{gone}")
    checkpoint = LocalFolder(folder.path / name)
    checkpoint.title = folder.title
    return checkpoint


def is_adapter(folder: Folder) -> bool:
    """Some trainers save the base's config.json beside an adapter."""
    return lora.CONFIG in folder and not has_weights(folder)


def _base_of(adapter: Folder, stream: bool) -> Folder:
    settings = Settings(adapter.json(lora.CONFIG), f"{lora.CONFIG} in {adapter}")
    key = "model" if settings.has("lora_parameters") else "base_model_name_or_path"  # mlx-lm's
    advice = "Name the base model with --base"
    name = settings.values.get(key)
    if not isinstance(name, str) or not name or "\0" in name:
        raise settings.error(key, f"so its base is unknown. {advice}")
    is_local = os.path.lexists(name)
    if is_local and not isinstance(adapter, LocalFolder):
        raise settings.error(key, f"but a hub model cannot choose a local folder. {advice}")
    revision = settings.values.get("revision")
    if not is_local and revision not in (None, "", "main"):
        name += "@" + quote(str(revision), safe="")
    try:
        base = locate(name, stream)
    except GGToolsError as error:
        raise settings.error(key, f"which cannot be opened ({error}). {advice}") from None
    if not isinstance(base, Folder) or is_adapter(base):
        raise settings.error(key, f"which is not a whole model's folder. {advice}")
    return base


def _in_memory(
    model: Module, lora: StrPath | None, tokenizer: bool | Pretrained, adapter_apart: bool
) -> tuple[StrPath, StrPath | None]:
    from ggtools.source.live.folders import folders_of  # Only a Python program has one.

    # The folder that it came from may lack the tokens and the template that it was trained with.
    if tokenizer is True and not adapter_apart:
        raise GGToolsError(
            "a model in memory holds no tokenizer; pass tokenizer=tokenizer, or its processor if "
            "it sees images, or tokenizer=False to do without"
        )
    given = None if isinstance(tokenizer, bool) else tokenizer
    folder, adapter = folders_of(model, given, adapter_apart)
    if adapter is not None and lora is not None:
        raise GGToolsError(f"the model has an active adapter, so it cannot be the base of {lora}")
    return folder, adapter or lora


def base_and_adapter(
    source: StrPath | Module,
    lora: StrPath | None,
    base: StrPath | None,
    tokenizer: bool | Pretrained = True,
    adapter_apart: bool = False,
) -> tuple[StrPath, StrPath | None]:
    """`ADAPTER --base BASE` is `BASE --lora ADAPTER`, and so is a PEFT model in memory.

    `adapter_apart`: the adapter is to be written without its base.
    """
    if isinstance(source, Module):
        if base is not None:
            raise GGToolsError("a model in memory holds its base, so it cannot go with base")
        return _in_memory(source, lora, tokenizer, adapter_apart)
    if not isinstance(tokenizer, bool):
        raise GGToolsError(f"tokenizer is for a model in memory; {source} must hold its own")
    if base is None:
        return source, lora
    if lora is not None:
        raise GGToolsError("--base makes the source an adapter, so it cannot go with --lora")
    return base, source


def model_and_adapter(
    folder: Folder, stream: bool, notes: list[str]
) -> tuple[Folder, Folder | None]:
    """The folder with the model's weights, and the adapter if that is what was named."""
    folder = chosen_checkpoint(folder, notes)
    if not is_adapter(folder):
        return folder, None
    base = _base_of(folder, stream)
    notes.append(f"{folder} is an adapter, and names its base: {base}")
    return base, folder
