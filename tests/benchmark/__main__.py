"""python -m tests.benchmark --help"""

import compileall
import os
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import click
import llvmlite.binding

from tests.benchmark import (
    adapters,
    calibration,
    embedders,
    low_bits,
    plot,
    quality,
    release,
    scale,
    sources,
    speed,
    tools,
    vision,
    vocabularies,
)
from tests.benchmark.harness import Bench
from tests.support.places import ROOT

SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        speed.headline,
        speed.mixes,
        speed.small_models,
        speed.reading,
        vision.vision,
        embedders.embedders,
        release.release,
        release.check,
        tools.tools,
        adapters.adapters,
        scale.families,
        sources.sources,
        scale.scale,
        scale.memory_caps,
        vocabularies.vocabularies,
        scale.deepseek,
        quality.default_search,
        quality.every_mix,
        calibration.calibration_cost,
        calibration.calibration_quality,
        calibration.generation,
        low_bits.low_bit_speed,
        low_bits.low_bit_quality,
        plot.plot,
    )
}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option(
    "--work",
    required=True,
    type=click.Path(path_type=Path),
    help="A folder with 60 GB free. Files are reused from run to run.",
)
@click.option(
    "--calibration-text",
    required=True,
    type=_FILE,
    help="For llama-imatrix: 16,384 tokens or more.",
)
@click.option("--evaluation-text", required=True, type=_FILE, help="WikiText-2's test split.")
def main(sections, work, **options):
    """Print Markdown tables, for the sections named or for all. Runs on Linux."""
    compileall.compile_dir(ROOT / "ggtools", quiet=1)  # As installing does.
    bench = Bench(work.absolute(), **options)
    print(f"CPU: {llvmlite.binding.get_host_cpu_name()}, {os.cpu_count()} cores")
    for name in sections or SECTIONS:
        SECTIONS[name](bench)
    bench.clear()


main()
