"""Signs that a folder holds more than the language model that its `model_type` names."""

import re
from collections.abc import Iterable
from contextlib import suppress

from ggtools.errors import GGToolsError, listing
from ggtools.formats.folder import Folder
from ggtools.jsontext import parse_json
from ggtools.source.config import Config, class_stem
from ggtools.source.settings import Settings

MODULES = "modules.json"

_LOADERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")
_POOLINGS = {
    "lasttoken": "last",
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
}
"""sentence-transformers' names, and llama.cpp's."""
_WEIGHTLESS_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")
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


def _read_modules(folder: Folder) -> dict[str, str]:
    """The class of each of sentence-transformers' modules, and its subfolder."""
    if MODULES not in folder:
        return {}
    # The file holds a list, and parse_json takes only objects.
    wrapped = f'{{"modules": {folder.open(MODULES).text()}}}'.encode()
    listed = Settings(parse_json(wrapped, MODULES), MODULES).items("modules", dict)
    return {str(each.get("type")).rpartition(".")[2]: str(each.get("path")) for each in listed}


def _pooling(folder: Folder, subfolder: str) -> str:
    """llama.cpp's name for it, or a placeholder if the folder does not say."""
    name = f"{subfolder}/config.json"
    stated = folder.json(name) if re.fullmatch(r"[\w-]+", subfolder) else {}
    prefix = "pooling_mode_"
    modes = [key.removeprefix(prefix) for key, on in stated.items() if on and prefix in key]
    if mode := stated.get("pooling_mode"):
        modes = list(map(str, mode)) if isinstance(mode, list) else [str(mode)]
    if len(modes) > 1 or not set(modes) <= set(_POOLINGS):
        raise GGToolsError(f"{name} asks for pooling by {listing(modes)}, which llama.cpp lacks")
    return _POOLINGS[modes[0]] if modes else "TYPE"


def _is_reranker(folder: Folder) -> bool:
    """Nothing but its name or its model card tells Qwen3-Reranker from a chat model."""
    if "rerank" in folder.title.lower():
        return True
    with suppress(GGToolsError):  # A model needs no card.
        card = folder.open("README.md")
        return bool(_RANKING_TAG.search(card.read(0, min(card.size, _CARD_BYTES)).tobytes()))
    return False


def _embedder_or_reranker(folder: Folder) -> list[str]:
    modules = _read_modules(folder)
    if others := [kind for kind in modules if kind not in _WEIGHTLESS_MODULES]:
        raise GGToolsError(
            f"{MODULES} in {folder} lists {listing(others)}, which cannot be converted, and "
            "without which the model gives other results"
        )
    if "Pooling" in modules:
        return [
            f"{MODULES} makes this an embedding model, but its pooling and prompts are left out: "
            f"run llama.cpp with --embeddings --pooling {_pooling(folder, modules['Pooling'])}"
        ]
    return [_RERANKER] if "LogitScore" in modules or _is_reranker(folder) else []


def review(config: Config, folders: Iterable[Folder]) -> list[str]:
    """Refuses what would give other results unnoticed, and returns notes on the rest."""
    notes = [note for folder in folders for note in _embedder_or_reranker(folder)]
    return (assumption(config) or _own_code(config)) + list(dict.fromkeys(notes))


def refuse_classifier(names: Iterable[str]) -> None:
    if found := next(filter(_CLASSIFIER.match, names), None):
        raise GGToolsError(
            f"the weights hold {found.partition('.')[2]}, the head of a classifier, reranker or "
            "reward model; only language models can be converted"
        )
