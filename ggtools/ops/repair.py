"""`ggtools repair`."""

from dataclasses import dataclass, field, replace
from functools import partial

from ggtools.arguments import public
from ggtools.checks.alone.checkup import header_faults
from ggtools.checks.fixes import Fixes
from ggtools.checks.loading import container_problems
from ggtools.checks.verification import Report, count_header_faults, verify_opened
from ggtools.conversion.drafts import with_drafts
from ggtools.conversion.translate import Opened
from ggtools.conversion.writing import VerificationError
from ggtools.display import reprs
from ggtools.editing.gguf import lay_out_edited
from ggtools.editing.in_place import locate_for_editing, write_in_place
from ggtools.editing.repair import Change, changes_between, repaired
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.locate import input_paths, read_checkpoint
from ggtools.formats.projector import is_projector
from ggtools.ops.sources import open_model
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.targets import check_targets, in_place_target
from ggtools.pipeline.written import Written, file_path, write_all
from ggtools.runnable import runnable
from ggtools.source.trained import base_and_adapter


@dataclass(frozen=True)
class Repaired(Written):
    changes: tuple[Change, ...] = ()
    report: Report = field(kw_only=True)

    __repr__ = reprs.repaired


class RepairError(VerificationError):
    """The file would still differ from the source, so nothing was written."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.args = (
            "nothing was written, as the file's tensors are damaged or are another model's: "
            + report.faults[0],
        )


def _check_repairable(model: Checkpoint, mend: Fixes) -> None:
    if model.format != "gguf":
        raise GGToolsError(f"{model.name} is not a GGUF file, which is what `repair` takes")
    if is_projector(model) or model.get("general.type") == "adapter":
        raise GGToolsError(
            f"{model.name} is a projector or an adapter, and has no tokenizer or template to "
            f"repair. Make it again: {mend.convert(model)}"
        )
    if not model.tensors or model.get("general.type") == "imatrix":
        raise GGToolsError(f"{model.name} has no weights, by which to tell that it is the source's")


def _as_in_file(opened: Opened, file: Checkpoint) -> Checkpoint:
    """The source as a GGUF model, with a draft layer only if the file has one."""
    has_drafts = any(".nextn." in name for name in file.tensors)
    return with_drafts(opened, wanted=True).gguf if has_drafts else opened.gguf


def _notes(mended: Checkpoint, report: Report) -> list[str]:
    notes = [f"`check` would still find that {fault}" for fault in header_faults(mended)]
    if report.proof and report.proof.bounded:
        notes.append(
            "these weights can be matched to the source's only within error bounds, so a close "
            "relative of the true source would have passed too"
        )
    return notes


@public
def repair(
    file: StrPath,
    output: StrPath | None = None,
    *,
    source: StrPath,
    lora: StrPath | None = None,
    base: StrPath | None = None,
    family: str | None = None,
    task: str | None = None,
    in_place: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Repaired:
    """Give a GGUF file its source's settings, tokenizer and chat template. No tensor byte changes.

    Nothing is written unless the result passes `verify`: otherwise `VerificationError` is raised.

    Args:
        file: The GGUF file to repair.
        output: The file to write. Leave it out to repair in place.
        source: The model that the file was made from: a folder, a hub id or the GGUF file that
            it was quantized from.
        lora: An adapter that was merged into the source: a folder, a hub id or a LoRA GGUF.
        base: The base model, if `source` is an adapter that names another, or none.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.
        task: "embed" or "rerank", where the folder does not say what the model is for.
        in_place: Replace the file, atomically.
        force: Replace an output that exists. An input is never replaced.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        The `paths` that were written, their `size`, `notes`, the `report` of `verify`, and the
        `changes`, each with a key's `name` and its value `before` and `after`.

    Example:
        >>> _ = ggtools.edit("mini.gguf", "bad.gguf", set={"llama.rope.freq_base": 10000})
        >>> result = ggtools.repair("bad.gguf", "good.gguf", source="samples/mini-llama")
        >>> [(change.name, change.after.value) for change in result.changes]
        [('llama.rope.freq_base', 500000.0)]
    """
    place = locate_for_editing(file, output, in_place)
    if not isinstance(place, LocalFile):
        raise GGToolsError(f"{place} is not a GGUF file, which is what `repair` takes")
    model = read_checkpoint(place)
    mend = Fixes.from_source(file, source, lora=lora, base=base, family=family, task=task)
    _check_repairable(model, mend)
    target = None if output is None else file_path(output, "gguf")
    if target:  # Fail before any download.
        check_targets([target] if len(model.files) == 1 else [], [place.path], force)
    else:
        in_place_target(place.path)

    opened = open_model(*base_and_adapter(source, lora, base), family=family, task=task)
    reference = runnable(opened.source or opened.gguf)
    mended = repaired(_as_in_file(opened, model), model, partial(count_header_faults, reference))
    name = str(output or file)
    (report,) = verify_opened(reference, {name: mended}, threads=threads, progress=progress)
    if not report.ok:
        name = f"{file}, given the settings of {source}"
        raise RepairError(replace(report, file=name, fixes=(mend.convert(model),)))

    changes = tuple(changes_between(model, mended))
    notes = _notes(mended, report)
    outputs = lay_out_edited(model, mended, {each: each for each in model.tensors}, target)
    workers = Workers(threads, progress=progress)
    if target:
        inputs = input_paths(place, model) + opened.paths
        written = write_all(outputs, inputs, force, workers, notes)
    elif changes or container_problems(model):
        written = write_in_place(outputs, workers, notes)
    else:
        written = Written((), 0, tuple(notes))
    size = written.size if target else sum(LocalFile.at(each.name).size for each in model.files)
    report = replace(report, size=size)
    return Repaired(written.paths, written.size, written.notes, changes, report=report)
