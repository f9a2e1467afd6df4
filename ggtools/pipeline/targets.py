"""Which files an output may replace, and which old ones must go with it."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from ggtools.errors import GGToolsError, file_errors, listing
from ggtools.formats.folder import INDEX, SINGLE, TEMPLATES_FOLDER
from ggtools.formats.parts import Parts

_MOST_LINKS = 40  # Linux follows no more.
# What transformers, or ggtools, reads from a model's folder if it is there.
_READ_IF_PRESENT = re.compile(
    r"(generation_|tokenizer_|quantize_|quantization_|hf_quant_|(video_)?(pre)?processor_)?"
    r"config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|chat_template|tekken|modules)\.json"
    r"|(tokenizer|spiece|tiktoken)\.model|(merges|vocab)\.txt"
    rf"|(chat_template|{TEMPLATES_FOLDER}/.*)\.jinja"
)


def whole_name(path: Path) -> Path:
    """The name that a model would have unsplit, given a part or an index."""
    parts = Parts.of(path.name)
    name = parts.whole if parts else path.name
    return path.with_name(name.removesuffix(".index.json") or path.name)


def is_read_with_weights(name: str) -> bool:
    """Whether a file of this name in a model's folder is part of its settings or its tokenizer."""
    return _READ_IF_PRESENT.fullmatch(name.lower()) is not None


def files_in(folder: Path) -> list[Path]:
    with file_errors("read", folder):
        return sorted(folder.iterdir()) if os.path.isdir(folder) else []


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    for other in others:
        with contextlib.suppress(OSError):
            if path.samefile(other):
                return True
    return False


def _check_not_in_use(path: Path) -> None:
    """Windows replaces no file that is open or read-only. Better to learn that before the work."""
    if sys.platform == "win32":
        with file_errors("replace", path):
            os.rename(path, path)
        if not os.access(path, os.W_OK):
            raise GGToolsError(f"cannot replace {path}: it is read-only")


def check_targets(paths: Sequence[Path], inputs: Iterable[Path], force: bool) -> None:
    """Refuse to replace an input, under any name, or anything else unless `force`."""
    inputs = list(inputs)
    for path in paths:
        with file_errors("write", path):
            if not path.parent.is_dir():
                raise GGToolsError(f"cannot write {path}: the folder {path.parent} does not exist")
        if not os.path.lexists(path):
            continue
        if os.path.exists(path) and not os.path.isfile(path):
            raise GGToolsError(f"cannot write {path}: it is a folder or a device, not a file")
        if _is_among(path, inputs):
            raise GGToolsError(f"{path} is an input, and inputs are never overwritten")
        if not force:
            raise GGToolsError(f"{path} exists; use --force to replace it")
        _check_not_in_use(path)


def _is_in_hub_cache(path: Path) -> bool:
    """The layout is models--OWNER--NAME/snapshots/REVISION/FILE, linked to .../blobs/HASH."""
    return any(
        repository.startswith(("models--", "datasets--")) and inner in ("snapshots", "blobs")
        for repository, inner in itertools.pairwise(Path(os.path.realpath(path.parent)).parts)
    )


def in_place_target(path: Path) -> Path:
    """The file to replace when editing `path` in place: the one at the end of any links."""
    step = path
    for _ in range(_MOST_LINKS):
        if _is_in_hub_cache(step):
            raise GGToolsError(
                f"{path} is in the Hugging Face cache, which other programs trust to hold the "
                "hub's files; name an output in place of --in-place"
            )
        if step.absolute().parent.name == "blobs" and step.name.startswith("sha256-"):
            raise GGToolsError(
                f"{path} is in Ollama's store, which names a file by its content; name an output "
                "in place of --in-place"
            )
        if not step.is_symlink():
            break
        step = step.parent / step.readlink()
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _part_count(path: Path) -> int | None:
    parts = Parts.of(path.name)
    return parts.count if parts else None


def _parts_of_other_counts(paths: Sequence[Path]) -> list[Path]:
    counts = {whole_name(path): count for path in paths if (count := _part_count(path))}
    return [
        file
        for whole, count in counts.items()
        for file in files_in(whole.parent)
        if whole_name(file) == whole and _part_count(file) not in (None, count)
    ]


def _rival_weights(paths: Sequence[Path]) -> list[Path]:
    """A folder's weights are one file or an index with shards. Given both, tools disagree."""
    folders = {path.parent for path in paths if path.name in (SINGLE, INDEX)}
    return [
        file
        for folder in sorted(folders)
        for file in files_in(folder)
        if whole_name(file).name.lower() == SINGLE
    ]


def _rival_settings(folder: Path) -> list[Path]:
    return [
        file
        for file in files_in(folder) + files_in(folder / TEMPLATES_FOLDER)
        if is_read_with_weights(file.relative_to(folder).as_posix())
    ]


def stale_files(
    paths: Sequence[Path], inputs: Sequence[Path], force: bool, folder: Path | None = None
) -> list[Path]:
    """Old files that would override the outputs, or mix with them. Only `force` may remove them.

    With `folder`, the outputs are a whole model in that folder.
    """
    rivals = _rival_weights(paths) + (_rival_settings(folder) if folder else [])
    # No reader mixes parts of two counts, so those may stay if they are being read.
    rivals += [part for part in _parts_of_other_counts(paths) if not _is_among(part, inputs)]
    stale = sorted(set(rivals) - set(paths))
    for path in stale:
        if _is_among(path, inputs):
            raise GGToolsError(
                f"{path} is an input, and would be mistaken for the output; choose another folder"
            )
    if stale and not force:
        raise GGToolsError(
            f"older files would mix with the output: {listing(stale)}; use --force to remove them"
        )
    check_targets(stale, (), force)
    return stale
