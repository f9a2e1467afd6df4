"""What `convert`, `verify` and `generate` do with adapter files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ggtools.conversion.adapted import base_as_gguf
from ggtools.conversion.adapter_file import translate_adapter
from ggtools.conversion.identity import identified
from ggtools.conversion.job import ConvertedFile, Job
from ggtools.conversion.ladder import stored_type
from ggtools.conversion.options import Destination, Quantization
from ggtools.conversion.writing import VerificationError, making
from ggtools.dtypes import DTYPES, F16, F32, FLOATS, DType
from ggtools.errors import GGToolsError, listing
from ggtools.families.loading import load_source
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.locate import open_gguf
from ggtools.ops.overrides import Overrides
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Filling, Workers
from ggtools.pipeline.staging import staged
from ggtools.quant.mixes import Mix
from ggtools.source.loading import Source, open_folder
from ggtools.tensors import Tensor

if TYPE_CHECKING:
    from ggtools.checks.verification import Report
    from ggtools.runnable import Runnable

_MIXES = ("f32", "f16", "bf16", "q8_0")


def is_adapter_file(path: StrPath) -> bool:
    return bool(open_gguf(path).get("general.type") == "adapter")


def verify_adapters(
    source: "Runnable",
    files: Mapping[str, StrPath],
    family: str | None,
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> "list[Report]":
    """`files` maps the name to report to the path to read."""
    from ggtools.checks.adapter_file import AdapterCheck

    origin = source.origin
    if not isinstance(origin, Source) or origin.adapter is None:
        raise GGToolsError(
            f"{next(iter(files))} is an adapter, so it is checked against the base model's folder "
            "and the trained adapter: ggtools verify BASE FILE --lora ADAPTER"
        )
    base = base_as_gguf(origin, family)
    path = None if text is None else Path(text)
    check = AdapterCheck(source, base, path, tokens, thread_count(threads), progress)
    return [check.report(name, open_gguf(file)) for name, file in files.items()]


def _check_options(options: Quantization, destination: Destination, overrides: Overrides) -> None:
    given = {
        "--tensor-type": options.tensor_types,
        "--recipe": options.recipe,
        "--size or --bits": options.has_budget,
        "--calibrate": options.calibrate not in (None, "none"),
        "--imatrix": options.imatrix,
        "--text": options.text,
        "--save-recipe": destination.recipe,
        "--split-size": destination.part_limit,
        "--chat-template": overrides.templates,
    }
    if unusable := [option for option, value in given.items() if value]:
        raise GGToolsError(f"--adapter cannot be combined with {listing(unusable)}")
    if any(mix and mix.name not in _MIXES for mix in options.mixes):
        raise GGToolsError(f"an adapter file's --quant is one of {', '.join(_MIXES)}")


def _type_of(tensor: Tensor, mix: Mix | None) -> DType:
    if mix is None:
        return tensor.dtype if tensor.dtype in FLOATS else F32
    wanted = DTYPES[mix.base]
    return F16 if tensor.columns % wanted.block else wanted


def _job(adapter: Checkpoint, mix: Mix | None, destination: Destination, keys: Metadata) -> Job:
    types = {name: _type_of(tensor, mix) for name, tensor in adapter.tensors.items()}
    wanted = DTYPES[mix.base] if mix else None
    fallbacks = {name: wanted for name in types if wanted and types[name] != wanted}
    return Job(adapter, destination.path_for(mix), mix, types, fallbacks, overrides=keys)


def _verified(
    source: Source, files: Mapping[str, Path], family: str | None, workers: Workers
) -> "Sequence[Report]":
    from ggtools.runnable import runnable

    reports = verify_adapters(
        runnable(source), files, family, threads=workers.threads, progress=workers.progress
    )
    for report in reports:
        if not report.ok:
            raise VerificationError(report)
    return reports


def write_adapter(
    name: StrPath,
    lora: StrPath | None,
    family: str | None,
    options: Quantization,
    destination: Destination,
    overrides: Overrides,
    workers: Workers,
    *,
    dry_run: bool,
    force: bool,
    verify: bool,
) -> tuple[tuple[ConvertedFile, ...], tuple[str, ...]]:
    """The files, and notes. A hub base is not downloaded, unless it is needed to verify."""
    _check_options(options, destination, overrides)
    stream = dry_run or not verify
    source = load_source(open_folder(name, stream), lora, stream, dry_run=True, family=family)
    adapter = identified(translate_adapter(source), source.folder, source.adapter, is_whole=False)
    notes = list(adapter.notes)
    keys = overrides.keys_for(adapter, notes)
    destination = destination.named_for(adapter.metadata | keys, stored_type(adapter))
    jobs = [_job(adapter, mix, destination, keys) for mix in options.mixes]
    outputs = [job.outputs[0] for job in jobs]
    reports: Sequence[Report | None] = [None] * len(jobs)
    if not dry_run:
        with making(destination.folder), staged(outputs, source.paths, force, notes=notes) as paths:
            Filling(outputs, paths, workers).finish()
            if verify:
                files = {str(each.path): path for each, path in zip(outputs, paths, strict=True)}
                reports = _verified(source, files, family, workers)
    summaries = (job.summary(report) for job, report in zip(jobs, reports, strict=True))
    return tuple(summaries), tuple(notes)
