"""`ggtools convert`."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from ggtools.arguments import Module, Pretrained, public
from ggtools.conversion import writing
from ggtools.conversion.drafts import with_drafts
from ggtools.conversion.job import ConvertedFile
from ggtools.conversion.ladder import Ladder
from ggtools.conversion.options import Destination, Quantization
from ggtools.conversion.projector import ProjectorRequest
from ggtools.display import reprs
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.ops.overrides import Overrides
from ggtools.ops.sources import open_model
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import oversized
from ggtools.pipeline.targets import check_targets
from ggtools.source.trained import base_and_adapter


@dataclass(frozen=True)
class Conversion:
    files: tuple[ConvertedFile, ...]
    notes: tuple[str, ...]
    seconds: float

    __repr__ = reprs.conversion


@public
def convert(
    source: StrPath | Module,
    output: StrPath | None = None,
    quant: str | Sequence[str] | None = None,
    *,
    verify: bool = False,
    threads: int | None = None,
    tokenizer: bool | Pretrained = True,
    force: bool = False,
    dry_run: bool = False,
    imatrix: StrPath | None = None,
    tensor_types: Mapping[str, str] | None = None,
    requantize: bool = False,
    calibrate: str | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    text: StrPath | None = None,
    recipe: StrPath | None = None,
    save_recipe: StrPath | None = None,
    split_size: int | str | None = None,
    lora: StrPath | None = None,
    base: StrPath | None = None,
    adapter: bool = False,
    mtp: bool = True,
    family: str | None = None,
    task: str | None = None,
    mmproj: bool | str = True,
    set: Mapping[str, object] | None = None,
    chat_template: StrPath | None = None,
    stream: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Convert a model folder, a hub model or a GGUF file to GGUF.

    Args:
        source: A model folder, an adapter, a training run's folder, a hub id or a GGUF file.
            Or a transformers or PEFT model in memory, on any device.
        output: The file to write. `{quant}` in it stands for the mix, and `{QUANT}` for the same in
            capitals. In a folder, by default the current one, files get GGUF's conventional names.
        quant: A mix such as "q4_k_m", or several. Without one, the conversion is lossless.
        verify: Keep the files only if they pass `verify`.
        threads: How many threads work. By default, one for each core that the process may use.
        tokenizer: False leaves the tokenizer out, so that the file takes token ids only. A model
            in memory needs its tokenizer here, or its processor if it sees images.
        force: Replace outputs that exist. An input is never replaced.
        dry_run: Work out each tensor's type and the size, and write nothing.
        imatrix: An importance matrix, from `calibrate` or llama-imatrix.
        tensor_types: Types to force, by pattern: {"attn_v": "q8_0"}. The first match wins.
        requantize: Allow a source GGUF that is already quantized.
        calibrate: "none", "norms", "quick" (the default) or "best".
        size: In place of `quant`, the most faithful file within this size, such as "900MB".
        bits: The same, in bits per weight.
        text: A text file to calibrate on, in place of the built-in text.
        recipe: A recipe file to take the tensors' types from.
        save_recipe: Where to save the tensors' types as a recipe.
        split_size: Write parts of at most this size, such as "2GB".
        lora: An adapter to merge: a folder, a hub id or a LoRA GGUF.
        base: The base model, if `source` is an adapter that names another, or none.
        adapter: Write the adapter as a LoRA GGUF, in place of merging it.
        mtp: False leaves out the draft layer, if the source has one.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.
        task: "embed" or "rerank", where the folder does not say what the model is for.
        mmproj: A model that sees images also gets `mmproj-` and `output`'s name, in "f16". Name
            that type, "bf16", "f32" or "q8_0" to insist on one; False leaves it out.
        set: Keys to set, by KEY or KEY:TYPE, as in `edit`.
        chat_template: A file of Jinja text, or JSON such as tokenizer_config.json.
        stream: Read a hub model's weights by range, without storing them.
        executor: Runs the tasks in place of this process's threads.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        `files`, `notes` and `seconds`. Each file has `quant`, `path`, `paths`, `size`,
        `bits_per_weight`, `tensors`, `is_projector` and, with `verify`, `report`. A projector
        comes last.

    Raises:
        VerificationError: With `verify`, a file failed. Nothing was kept.

    Example:
        >>> result = ggtools.convert("samples/mini-llama", "out-{quant}.gguf", ["q4_k_m", "q8_0"])
        >>> [file.path.name for file in result.files]
        ['out-q4_k_m.gguf', 'out-q8_0.gguf']
    """
    began = time.perf_counter()
    source, lora = base_and_adapter(source, lora, base, tokenizer, adapter)
    tokenizer = tokenizer is not False
    destination = Destination.of(output, save_recipe, split_size)
    quantization = Quantization(
        quant=quant,
        tensor_types=tensor_types or {},
        recipe=recipe,
        requantize=requantize,
        size=size,
        bits=bits,
        calibrate=calibrate,
        imatrix=imatrix,
        text=text,
    )
    projector = ProjectorRequest(mmproj)
    overrides = Overrides.read(set, chat_template)
    quantization.check(dry_run)
    destination.check(quantization.mixes)
    workers = Workers(thread_count(threads), executor, progress, stream)
    if not (dry_run or destination.part_limit or destination.folder):  # Refuse before any download.
        paths = [destination.path_for(mix) for mix in quantization.mixes]
        check_targets(paths, [Path(source)], force)

    if adapter:
        if projector.is_demanded:
            raise GGToolsError("--mmproj writes a merged projector, so it cannot go with --adapter")
        from ggtools.ops.adapters import write_adapter

        written = write_adapter(
            source,
            lora,
            family,
            quantization,
            destination,
            overrides,
            workers,
            dry_run=dry_run,
            force=force,
            verify=verify,
        )
        return Conversion(*written, time.perf_counter() - began)

    opened = open_model(
        source, lora, tokenizer, stream=stream or dry_run, dry_run=dry_run, family=family, task=task
    )
    opened = with_drafts(opened, mtp)
    notes = list(opened.gguf.notes)
    ladder = Ladder(opened, quantization, destination, overrides.keys_for(opened.gguf, notes))
    notes += ladder.notes
    projectors = projector.jobs(
        ladder.jobs[0], ladder.destination, notes, thread_count(threads), dry_run
    )
    jobs = [*ladder.jobs, *projectors]

    if dry_run:
        notes += ladder.dry_run_notes()
        files = [job.summary(None) for job in jobs]
    else:
        inputs = [*opened.paths, *quantization.inputs, *overrides.inputs]
        with writing.making(destination.folder):
            if quantization.method == "best":  # Refuse before the long run.
                writing.check_writable(jobs, inputs, force)
            jobs = [*ladder.calibrated(workers, notes), *projectors]
            files = writing.write(jobs, inputs, workers, notes, force=force, verify=verify)

    for job in jobs:
        notes += oversized(job.outputs, job.part_limit)
    return Conversion(tuple(files), tuple(notes), time.perf_counter() - began)
