"""Loads a file as llama.cpp would, as far as ggtools knows how."""

import json

from ggtools import families
from ggtools.checks.alone.names import ARCHITECTURES, TOKENIZER_MODELS
from ggtools.checks.alone.report import Examination
from ggtools.checks.loading import (
    REFUSED,
    build_unless_scaled,
    check_pre_tokenizer,
    check_projector,
    container_problems,
)
from ggtools.errors import GGToolsError
from ggtools.families.common import runtime_keys
from ggtools.families.common.runtime import Graph
from ggtools.formats.checkpoint import Checkpoint, Strings
from ggtools.formats.header import Header, UnloadableError, type_name
from ggtools.formats.key_types import accepted_types
from ggtools.formats.projector import is_projector
from ggtools.formats.tokens import PREFIX
from ggtools.formats.values import gguf_setting
from ggtools.model.pooling import TextNetwork
from ggtools.source.adapters import file as adapter_file
from ggtools.tokenizer.runtime import RuntimeTokenizer, has_tokenizer, takes_pre_tokenizer

_PRE = PREFIX + "pre"
_OTHER_EMBEDDING_ROWS = ("eagle3", "inkling2", "inkling2_loop")


def _retyping(file: Checkpoint, problem: str) -> tuple[str, str] | None:
    """The key and the value to set again, if all that is wrong is that key's type."""
    architecture = str(file.get("general.architecture"))
    for key, value in file.metadata.items():
        if problem.startswith(f"key {key} is {type_name(value)},") and type_name(value)[0] != "[":
            text = value if isinstance(value, str) else json.dumps(file.get(key))
            try:
                gguf_setting(key, text, file.metadata, architecture)
            except GGToolsError:
                return None
            return (key, text) if accepted_types(key, architecture) else None
    return None


def refuse(file: Checkpoint, problem: object, exam: Examination) -> None:
    """Report what stops llama.cpp. A tensor that does not fit may be a key's fault."""
    mend = exam.mend
    if retyping := _retyping(file, str(problem)):
        fixes = [mend.set(*retyping)]
    elif is_projector(file) or file.get("general.type") == "adapter":
        fixes = [mend.convert(file)]
    elif str(problem).startswith("key "):
        fixes = [mend.repair()]
    else:
        fixes = [mend.repair(), mend.convert(file)]
    exam.fault(f"{REFUSED}{problem}", *fixes)


def check_container(file: Checkpoint, exam: Examination) -> None:
    for problem in container_problems(file)[:3]:
        refuse(file, problem, exam)


def _check_architecture(header: Header, exam: Examination) -> bool:
    if header.architecture not in ARCHITECTURES:
        exam.fault(
            f"{REFUSED}it knows no architecture {header.architecture!r}, unless your build is a "
            "fork or is newer than ggtools",
            exam.mend.repair(),
        )
    return header.architecture in ARCHITECTURES


def _check_common_keys(header: Header) -> None:
    """What load_hparams asks of every architecture, and an embedding that fits the vocabulary."""
    header.count("context_length")
    header.count("embedding_length")
    header.positive("block_count", most=512)
    for key in ("attention.head_count", "attention.head_count_kv", "pooling_type"):
        header.check_type(key)
    runtime_keys.check_types(header)
    tokens = header.checkpoint.metadata.get(PREFIX + "tokens")
    embedding = header.tensors.get("token_embd.weight")
    if header.architecture in _OTHER_EMBEDDING_ROWS or not isinstance(tokens, Strings):
        return
    if embedding and embedding.rows != len(tokens):
        rows = f"{embedding.rows:,} rows for {len(tokens):,} tokens"
        raise UnloadableError(f"tensor token_embd.weight has {rows}")


def load_network(header: Header, exam: Examination) -> TextNetwork | None:
    """None unless it computes what llama.cpp does."""
    file = header.checkpoint
    if not _check_architecture(header, exam):
        return None
    if families.find("runtime", Graph, header.architecture) is None:
        exam.skip_perplexity(
            f"ggtools does not run {header.architecture}, so its own keys, its tensors' names and "
            "shapes, and its perplexity"
        )
        _check_common_keys(header)
        exam.passed.append("the keys that all architectures share")
        return None
    if (network := build_unless_scaled(file)) is None:
        exam.skip_perplexity("the scale tensors, which ggtools does not apply, and so perplexity")
        return None
    exam.passed.append("keys and tensors")
    if network.departures:
        exam.skip_perplexity("perplexity, as the file has settings that ggtools does not apply")
        return None
    return network


def _check_splitting(header: Header, exam: Examination) -> None:
    check_pre_tokenizer(header)
    if header.text(_PRE, ""):
        return
    missing = f"{_PRE} is missing, so llama.cpp splits text by a generic rule, and not the model's"
    if header.tensors:
        exam.fault(missing, exam.mend.repair())
    else:
        exam.notes.append(missing)  # There is no model to suffer.


def load_tokenizer(header: Header, exam: Examination) -> RuntimeTokenizer | None:
    if not has_tokenizer(header):
        exam.notes.append("the file has no tokenizer, so llama.cpp takes only token ids for it")
        return None
    name = header.text(PREFIX + "model")
    if name not in TOKENIZER_MODELS:
        raise header.error(PREFIX + "model", f"is {name!r}, a tokenizer that it does not know")
    if takes_pre_tokenizer(header):
        _check_splitting(header, exam)
    try:
        return RuntimeTokenizer(header)
    except UnloadableError:
        raise
    except GGToolsError:
        exam.skip_perplexity(
            f"ggtools does not run the tokenizer {name!r}, so its keys, the template's tokens and "
            "perplexity"
        )
        return None


def load_projector(file: Checkpoint, exam: Examination) -> None:
    exam.unchecked.append("whether it fits a text model, and what it computes; `verify` tells")
    if file.get("clip.has_audio_encoder") is True:
        exam.unchecked.append("the keys and shapes of its audio encoder")
    try:
        check_projector(file)
    except UnloadableError:
        raise
    except GGToolsError:
        exam.unchecked.append("its keys and shapes, as ggtools does not run this kind of projector")
    else:
        exam.passed.append("keys and tensors")


def load_adapter(header: Header, exam: Examination) -> None:
    exam.unchecked.append("whether it fits a base model, and what it computes; `verify` tells")
    try:
        adapter_file.check_alone(header.checkpoint)
    except UnloadableError:
        raise
    except GGToolsError:
        pass  # An aLoRA: llama.cpp runs it, though we do not.
    if _check_architecture(header, exam):
        exam.passed.append("keys and tensors")
