"""Signs that a folder holds more than the language model that its `model_type` names."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ggtools.errors import GGToolsError
from ggtools.formats.folder import Folder
from ggtools.source.config import Config, class_stem
from ggtools.source.settings import Settings
from ggtools.source.task import MODULES, Task

TASKS = ("embed", "rerank")

_LOADERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")
_CLASSIFIER = re.compile(r"(model|transformer)\.(score|classifier|qa_outputs|v_head)\.")
_RANKING_TAG = re.compile(rb"^pipeline_tag:\W*text-ranking", re.MULTILINE)
_CARD_BYTES = 1 << 14
_RERANKER = (
    "this looks like a reranker. It is taken as a text model, with no ranking head: "
    "llama.cpp gives its logits, but --rerank will not work"
)


def assumption(config: Config) -> list[str]:
    """A note, if the user named the family."""
    if not config.is_assumed:
        return []
    family = config.wrapper.model_type if config.wrapper else config.model_type
    return [
        f"the model is taken as {family}, as --family says; its own code was not read, and may "
        "compute something else"
    ]


def _own_code(config: Config) -> list[str]:
    """transformers' own class stands in for code of the same name, as it does for Phi-3's."""
    table = config.outer.section("auto_map")
    loader = next(filter(table.has, _LOADERS), None)
    if loader is None:
        return []
    known = config.class_name
    stems = class_stem(known), config.wrapper and config.wrapper.model_type
    if class_stem(table.word(loader).rpartition(".")[2]) not in stems:
        raise table.error(
            loader,
            "code of the model's own, which is never run and may compute anything. "
            f"If it computes what {known} does, remove auto_map or pass --family "
            f"{stems[1] or config.model_type}",
        )
    return [
        f"auto_map names {table.values[loader]}, which is never run; the model is taken as "
        "transformers takes it without trust_remote_code"
    ]


def _is_reranker(folder: Folder) -> bool:
    """Nothing but its name or its model card tells Qwen3-Reranker from a chat model."""
    if "rerank" in folder.title.lower():
        return True
    with suppress(GGToolsError):  # A model needs no card.
        card = folder.open("README.md")
        return bool(_RANKING_TAG.search(card.read(0, min(card.size, _CARD_BYTES)).tobytes()))
    return False


def _answer_ids(config: Config, folder: Folder, scorer: Settings | None) -> list[int]:
    if scorer:
        ids = [scorer.count(key, least=0) for key in ("true_token_id", "false_token_id")]
    else:
        model = Settings(folder.json("tokenizer.json"), "tokenizer.json").section("model")
        vocabulary = model.section("vocab").values or folder.json("vocab.json")
        if absent := [word for word in config.rerank_answers if word not in vocabulary]:
            raise GGToolsError(f"the tokenizer has no token {absent[0]!r} for a reranker's answer")
        known = Settings(vocabulary, "the vocabulary")
        ids = [known.count(word, least=0) for word in config.rerank_answers]
    if max(ids) >= config.vocab_size:
        raise config.error("vocab_size", f"but the reranker answers with token {max(ids)}")
    return ids


def _reranker(config: Config, folder: Folder, scorer: Settings | None) -> Task:
    """A language model that answers yes or no."""
    if not config.rerank_answers:
        raise GGToolsError(
            f"this {config.model_type} model has no classifier's head, so it cannot rerank"
        )
    return Task("rank", config.rerank_answers, tuple(_answer_ids(config, folder, scorer)))


def _by_modules(config: Config, folder: Folder, notes: list[str]) -> Task | None:
    from ggtools.source import modules  # Most folders list none.

    listed = modules.read_modules(folder)
    by_kind = {module.kind: module for module in listed}
    if "Pooling" in by_kind:
        if config.asked_task == "rerank":
            raise GGToolsError(f"{MODULES} makes this an embedding model, not a reranker")
        return modules.read_embedder(folder, listed, config.context_length, notes)
    if "LogitScore" not in by_kind or config.asked_task == "embed":
        return None
    if not config.rerank_answers:
        notes.append(_RERANKER)
        return None
    return _reranker(config, folder, modules.settings_of(folder, by_kind["LogitScore"]))


def _task(config: Config, folders: Sequence[Folder], notes: list[str]) -> Task | None:
    """An adapter's folder comes last, and its modules replace the base's."""
    asked = config.asked_task
    folder = next((each for each in reversed(folders) if MODULES in each), None)
    if folder and (listed := _by_modules(config, folder, notes)):
        return listed
    if asked == "embed":  # As sentence-transformers takes a folder that lists no modules.
        is_two_way = config.is_encoder or config.bidirectional_key
        return Task("mean" if is_two_way else "last", is_guessed=True)
    stated = config.stated_task()
    if stated and (stated.ranks or not asked):
        return stated
    if not (asked or any(map(_is_reranker, folders))):
        return None
    if asked or config.rerank_answers:
        return _reranker(config, folders[0], None)
    notes.append(_RERANKER)
    return None


def _describe(task: Task) -> str:
    if not task.ranks:
        reason = ", though the folder names no pooling" if task.is_guessed else ""
        return f"an embedding model: the file sets --pooling {task.pooling}{reason}"
    if task.answers or len(task.labels) == 1:
        return "a reranker: run llama.cpp with --rerank"
    return (
        f"a classifier with {len(task.labels)} labels: llama.cpp's --rerank gives only the score "
        f"of the first, {task.labels[0]!r}"
    )


def ask(config: Config, task: str | None) -> Config:
    """Record the user's --task."""
    if task is not None:
        config.asked_task = task.strip().lower()
        if config.asked_task not in TASKS:
            raise GGToolsError(f"unknown task {task!r}; use {' or '.join(TASKS)}")
    return config


def refuse_task_for_file(file: object, task: str | None) -> None:
    if task is not None:
        raise GGToolsError(f"{file} states its own pooling; --task needs a model's folder")


def settle_task(config: Config, folders: Sequence[Folder]) -> list[str]:
    """Gives the config its task, and returns notes on it."""
    notes: list[str] = []
    config.take_up(_task(config, folders, notes))
    return [_describe(config.task), *notes] if config.task else list(dict.fromkeys(notes))


def review(config: Config, folders: Iterable[Folder]) -> list[str]:
    """Settles the task, refuses what would give other results unnoticed, and notes the rest."""
    notes = settle_task(config, list(folders))
    return (assumption(config) or _own_code(config)) + notes


def refuse_classifier(names: Iterable[str]) -> None:
    if found := next(filter(_CLASSIFIER.match, names), None):
        raise GGToolsError(
            f"the weights hold {found.partition('.')[2]}, the head of a classifier, reranker or "
            "reward model, but config.json names no class for sequence classification"
        )
