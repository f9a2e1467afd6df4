"""Compares a file's draft (MTP) layer with its source's: every setting and every weight.

transformers has no forward pass for one. Each side reads it as an ordinary layer with full
attention, between the tensors that join it to the model (graph_mtp in src/models/qwen35.cpp).
"""

from dataclasses import replace

from ggtools import families
from ggtools.checks.findings import Finding, runtime_limit
from ggtools.checks.structure import Comparison
from ggtools.checks.tally import Tally
from ggtools.checks.weights import judge_weights
from ggtools.errors import GGToolsError, listing
from ggtools.families.common.runtime import Graph
from ggtools.families.common.source import decoder_of
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header, UnloadableError
from ggtools.model.network import Model
from ggtools.model.parts import Part, chain
from ggtools.source.drafts import ROOT, draft_tensors, similar_layer
from ggtools.source.loading import Source


def _of_source(source: Source) -> list[Part]:
    if not source.drafts:
        return []
    decoder = decoder_of(source.config, draft_tensors(source))
    width = source.config.hidden_size
    steps = (
        decoder.norm(f"{ROOT}.pre_fc_norm_embedding"),
        decoder.norm(f"{ROOT}.pre_fc_norm_hidden"),
        decoder.linear(f"{ROOT}.fc", width, 2 * width),
        decoder.layer(f"{ROOT}.layers.0", similar_layer(source.config)),
        decoder.norm(f"{ROOT}.norm"),
    )
    return [chain(*steps)]


def _of_file(checkpoint: Checkpoint) -> list[Part]:
    header = Header(checkpoint)
    blocks = [f"blk.{index}" for index in range(header.layers, header.count("block_count"))]
    found = families.find("runtime", Graph, header.architecture)
    if not (blocks and found and found.loads_draft_layers):
        return []
    graph = found(header)
    attending = (i for i in range(header.layers) if f"blk.{i}.attn_output.weight" in graph)
    similar = next(attending, 0)
    layers: list[Part] = []
    for block in blocks:
        has_norm = f"{block}.nextn.shared_head_norm.weight" in graph
        steps = (
            graph.norm(f"{block}.nextn.enorm"),
            graph.norm(f"{block}.nextn.hnorm"),
            graph.linear(f"{block}.nextn.eh_proj", graph.n_embd, 2 * graph.n_embd),
            graph.layer(block, similar),
            graph.norm(f"{block}.nextn.shared_head_norm" if has_norm else "output_norm"),
        )
        layers.append(chain(*steps))
    if spare := sorted(graph.unused.keys() - header.without_drafts(graph.unused)):
        raise UnloadableError(f"it has tensors that the source's lacks: {listing(spare)}")
    return layers


def draft_findings(
    origin: Source | Checkpoint, file: Checkpoint, model: object, has_feedback: bool, threads: int
) -> list[Finding]:
    """`model` is the file's, without its draft layers."""
    if not isinstance(model, Model):
        return []
    first = len(model.layers)
    try:
        held = _of_file(file)
    except UnloadableError as error:
        return [Finding(f"the draft layer is broken: {error}", first)]
    try:
        expected = _of_source(origin) if isinstance(origin, Source) else _of_file(origin)
    except GGToolsError:
        expected = []
    if expected and not held:
        return [runtime_limit("the file leaves out the draft layer, which only adds speed")]
    if held and not expected:
        return [runtime_limit("the source has no usable draft layer, so the file's is unchecked")]
    if not held:
        return []
    comparison = Comparison(*(replace(model, layers=tuple(each)) for each in (expected, held)))
    tally = Tally([pair for pair in comparison.pairs if pair.layer is not None])
    tally.finish(threads, None)
    findings = comparison.findings + judge_weights(tally, has_feedback, {}, threads)[0]
    faults = (each for each in findings if each.is_fault)
    return [
        Finding(f"in the draft layer, {each.message}", first + (each.layer or 0)) for each in faults
    ]
