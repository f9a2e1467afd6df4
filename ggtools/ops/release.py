"""`ggtools release`."""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggtools.arguments import public
from ggtools.checks.fixes import operand
from ggtools.conversion import provenance, writing
from ggtools.conversion.drafts import with_drafts
from ggtools.conversion.ladder import Ladder
from ggtools.conversion.options import Destination, Quantization
from ggtools.conversion.projector import ProjectorRequest
from ggtools.display import reprs
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile, StrPath
from ggtools.formats import model_card, naming
from ggtools.formats.folder import LocalFolder, has_weights
from ggtools.formats.locate import open_gguf
from ggtools.ops.overrides import Overrides
from ggtools.ops.sources import open_model
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Workers, write
from ggtools.pipeline.plan import Output
from ggtools.pipeline.targets import files_in
from ggtools.pipeline.written import folder_path
from ggtools.publishing import documents
from ggtools.publishing.build import Build
from ggtools.publishing.card import PLOT, SUMS, Card
from ggtools.publishing.ledger import DOCUMENTS, WORK, Ledger, open_ledger
from ggtools.publishing.lineage import Lineage
from ggtools.publishing.quality import Measurement, ReleasedFile
from ggtools.source.trained import base_and_adapter, is_adapter

LADDER = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m")
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LONGEST_NAME = 96  # validate_repo_id in huggingface_hub.


@dataclass(frozen=True)
class Release:
    folder: Path
    files: tuple[ReleasedFile, ...]
    others: tuple[Path, ...]
    """The importance matrix, the card and the rest."""
    upload_command: str
    notes: tuple[str, ...]
    seconds: float

    __repr__ = reprs.release


def _check(folder: Path, options: Quantization, tokens: int | None, repo: str | None) -> None:
    if options.method not in ("quick", "best"):
        raise GGToolsError(f"a release calibrates as quick or best, not as {options.method!r}")
    options.check(dry_run=False)
    if tokens is not None and tokens < 1:
        raise GGToolsError(f"tokens must be at least 1, not {tokens}")
    if repo is not None and not _REPOSITORY.fullmatch(repo):
        raise GGToolsError(f"--repo must be OWNER/NAME or NAME, not {repo!r}")
    if folder.is_dir() and (has_weights(held := LocalFolder(folder)) or is_adapter(held)):
        raise GGToolsError(f"{folder} holds a model; a release needs a folder of its own")


def _usual_repository(lineage: Lineage) -> str:
    """The hub takes only ASCII letters and digits, with single marks between them."""
    stem = re.sub(r"[^\w.]+|\.{2,}", " ", naming.file_stem(lineage.metadata), flags=re.ASCII)
    name = "-".join([*stem.split(), "GGUF"])
    return name[-_LONGEST_NAME:].lstrip(".-")


def _upload_command(repository: str, folder: Path) -> str:
    place = operand(str(folder))
    return shlex.join(["hf", "upload", repository, place, ".", "--exclude", f"{WORK}/*"])


def _matrix_tokens(ledger: Ledger, build: Build) -> int:
    if build.matrix_name is None:
        return 0
    matrix = open_gguf(ledger.paths(build.fingerprints[-1])[0])
    return int(matrix.get("imatrix.chunk_count") * matrix.get("imatrix.chunk_size"))


def _add_documents(ledger: Ledger, build: Build, contents: dict[str, bytes]) -> None:
    """SHA256SUMS leaves the card out, which its owner is likely to edit."""
    contents = {SUMS: documents.checksums(ledger.digests(build.fingerprints))} | contents
    outputs = [Output(ledger.work / name, data, len(data)) for name, data in contents.items()]
    write(outputs, (), True, Workers(1))
    ledger.add({DOCUMENTS: [output.path for output in outputs]})


def _closing_notes(
    files: Sequence[ReleasedFile], paths: Sequence[Path], removed: Sequence[Path], folder: Path
) -> list[str]:
    notes = list(dict.fromkeys(limit for file in files for limit in file.quality.limits))
    if removed:
        notes.append(f"removed {listing(path.name for path in removed)}, of an earlier release")
    names = (path.name for path in files_in(folder) if path not in paths)
    if strangers := [name for name in names if name not in (WORK, ".git", ".gitattributes")]:
        notes.append(f"{folder} also holds {listing(strangers)}, which would be uploaded too")
    return notes


@public
def release(
    source: StrPath,
    folder: StrPath,
    quant: str | Sequence[str] | None = None,
    *,
    repo: str | None = None,
    calibrate: str | None = None,
    text: StrPath | None = None,
    test_text: StrPath | None = None,
    tokens: int | None = None,
    set: Mapping[str, object] | None = None,
    chat_template: StrPath | None = None,
    lora: StrPath | None = None,
    base: StrPath | None = None,
    family: str | None = None,
    task: str | None = None,
    mmproj: bool | str = True,
    split_size: int | str | None = None,
    requantize: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Release:
    """Make a folder that is ready for the hub: verified files, their checksums and a model card.

    Nothing is uploaded. A second call keeps the files that the first one finished.

    Args:
        source: A model folder, an adapter, a training run's folder, a hub id or a GGUF file.
        folder: Where the release goes. It is made if it is missing.
        quant: The mixes: by default q8_0, q6_k, q5_k_m, q4_k_m and q3_k_m.
        repo: The repository that it is meant for, as OWNER/NAME, for the commands in the card.
        calibrate: "quick" (the default) or "best".
        text: A text file to calibrate on, in place of the built-in text.
        test_text: A text file to measure quality on, in place of another built-in text.
        tokens: How many tokens to measure on: by default 128, or 2,048 of `test_text`.
        set: Keys to set, by KEY or KEY:TYPE, as in `edit`. The card follows them.
        chat_template: A file of Jinja text, or JSON such as tokenizer_config.json.
        lora: An adapter to merge: a folder, a hub id or a LoRA GGUF.
        base: The base model, if `source` is an adapter that names another, or none.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.
        task: "embed" or "rerank", where the folder does not say what the model is for.
        mmproj: The projector's type, or False to leave it out, as in `convert`.
        split_size: Write parts of at most this size, such as "48GB".
        requantize: Allow a source GGUF that is already quantized.
        force: Replace files that are from another source or other options, or were changed.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        The `folder`, its `files`, the paths of the `others`, the `upload_command`, `notes` and
        `seconds`. Each file has `quant`, `path`, `paths`, `size`, `is_projector`, `was_kept` and
        `quality`, which has a report's `agreement`, `vectors` or `scores`.

    Raises:
        VerificationError: A file failed. It is gone, and nothing was released.

    Example:
        >>> result = ggtools.release("samples/mini-llama", "hub", "q4_k_m", repo="me/Mini-GGUF")
        >>> result.files[0].path.name
        'Mini-Llama-1.2M-Q4_K_M.gguf'
        >>> print(result.upload_command)
        hf upload me/Mini-GGUF hub . --exclude '.ggtools/*'
    """
    began = time.perf_counter()
    source, lora = base_and_adapter(source, lora, base)
    place = folder_path(folder)
    mixes = LADDER if quant is None else quant
    options = Quantization(quant=mixes, calibrate=calibrate, text=text, requantize=requantize)
    _check(place, options, tokens, repo)
    destination = Destination.of(f"{place / WORK}{os.sep}", None, split_size)
    destination.check(options.mixes)
    projector = ProjectorRequest(mmproj)
    overrides = Overrides.read(set, chat_template)
    for file in filter(None, (text, test_text)):
        LocalFile.at(file)  # Fail before any download.
    cores = thread_count(threads)
    workers = Workers(cores, progress=progress)

    opened = with_drafts(open_model(source, lora, family=family, task=task), wanted=True)
    notes = list(opened.gguf.notes)
    keys = overrides.keys_for(opened.gguf, notes)
    ladder = Ladder(opened, options, destination, keys)
    projectors = projector.jobs(ladder.jobs[0], ladder.destination, notes, cores, dry_run=False)
    build = Build(opened, ladder, projectors, options)
    test = Measurement.of(opened.gguf, test_text, tokens)
    lineage = Lineage(opened.gguf.metadata | keys, opened.source)
    repository = repo or _usual_repository(lineage)
    contents = documents.license_files(opened.source, notes)

    with writing.making(place), open_ledger(place, cores) as ledger:
        names = [*build.names, *contents, model_card.NAME, PLOT, SUMS]
        inputs = [*opened.paths, *options.inputs, *overrides.inputs, test.text]
        ledger.check_replacing(build.fingerprints, names, inputs, force)
        ledger.clear_work(build.fingerprints)
        build.write(ledger, workers, notes)
        build.verify(ledger, test, workers)
        files = build.files(ledger)
        if picture := documents.picture(files):
            contents[PLOT] = picture
        card = Card(
            lineage=lineage,
            files=files,
            matrix=build.matrix_name,
            matrix_tokens=_matrix_tokens(ledger, build),
            others=list(contents),
            calibration_text=provenance.text_name(text) if text else None,
            test_text=provenance.text_name(test_text) if test_text else None,
            is_best=options.method == "best",
            repository=repository,
        )
        _add_documents(ledger, build, contents | {model_card.NAME: card.text().encode()})
        wanted = [*build.fingerprints, DOCUMENTS]
        ledger.check_replacing(
            wanted, ledger.digests(wanted), inputs, force
        )  # Files may have come.
        removed = ledger.release(wanted)
        paths = [path for fingerprint in wanted for path in ledger.paths(fingerprint)]

    notes += lineage.gaps() + test.shortfall(files[0].quality)
    notes += _closing_notes(files, paths, removed, place)
    others = tuple(path for path in paths if not any(path in file.paths for file in files))
    command = _upload_command(repository, place)
    return Release(place, tuple(files), others, command, tuple(notes), time.perf_counter() - began)
