"""A sentence-transformers folder, read as that library's modules load themselves."""

import re
from typing import NamedTuple

from ggtools.errors import GGToolsError, listing
from ggtools.formats import safetensors
from ggtools.formats.folder import SINGLE, Folder
from ggtools.jsontext import parse_json
from ggtools.source.settings import Settings
from ggtools.source.task import MODULES, Pooling, Task, dense_name
from ggtools.tensors import Tensor

TRANSFORMER_SETTINGS = "sentence_bert_config.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
UNHELD_KEYS = {
    TRANSFORMER_SETTINGS: ("max_seq_length",),
    _MODEL_SETTINGS: ("prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"),
}
_POOLINGS: dict[str, Pooling] = {
    "lasttoken": "last",
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
}
"""sentence-transformers' names, and llama.cpp's."""
_KNOWN = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout", "LogitScore")
_POSSIBLE_ORDER = re.compile(r"Transformer( Pooling( Dense)*( Normalize)*| LogitScore)?")
_VECTOR = "sentence_embedding"


class Module(NamedTuple):
    kind: str
    path: str


def _settings(folder: Folder, name: str) -> Settings:
    return Settings(folder.json(name), name)


def read_modules(folder: Folder) -> list[Module]:
    """Refuses a list that llama.cpp could not follow."""
    if MODULES not in folder:
        return []
    # The file holds a list, and parse_json takes only objects.
    wrapped = f'{{"modules": {folder.open(MODULES).text()}}}'.encode()
    listed = Settings(parse_json(wrapped, MODULES), MODULES).items("modules", dict)
    modules = [Module(str(m.get("type")).rpartition(".")[2], str(m.get("path"))) for m in listed]
    kinds = [module.kind for module in modules if module.kind != "Dropout"]
    if not _POSSIBLE_ORDER.fullmatch(" ".join(kinds)):
        odd = [kind for kind in kinds if kind not in _KNOWN]
        what = listing(odd) if odd else f"modules in the order [{', '.join(kinds[:9])}]"
        raise GGToolsError(
            f"{MODULES} in {folder} lists {what}, which cannot be converted, and without which "
            "the model gives other results"
        )
    return modules


def settings_of(folder: Folder, module: Module) -> Settings:
    name = f"{module.path}/config.json"
    if not re.fullmatch(r"[\w-]+", module.path) or name not in folder:
        raise GGToolsError(f"{MODULES} lists a {module.kind} module, but {folder} has no {name}")
    return _settings(folder, name)


def _pooling(stated: Settings) -> Pooling:
    prefix = "pooling_mode_"
    modes = [key.removeprefix(prefix) for key, on in stated.values.items() if on and prefix in key]
    if mode := stated.values.get("pooling_mode"):
        modes = list(map(str, mode)) if isinstance(mode, list) else [str(mode)]
    if len(modes) > 1 or not set(modes) <= set(_POOLINGS):
        raise GGToolsError(
            f"{stated.origin} asks for pooling by {listing(modes)}, which llama.cpp lacks"
        )
    return _POOLINGS[modes[0]] if modes else "mean"


def _dense_tensors(folder: Folder, module: Module, index: int) -> dict[str, Tensor]:
    stated = settings_of(folder, module)
    if not stated.word("activation_function", "tanh").endswith(".identity"):
        raise stated.error("activation_function", "but llama.cpp's dense modules are linear")
    if stated.flag("use_residual"):
        raise stated.error("use_residual", "but llama.cpp's dense modules have no such path")
    for key in ("module_input_name", "module_output_name"):
        if stated.word(key, _VECTOR) != _VECTOR:
            raise stated.error(key, "but llama.cpp's dense modules change the pooled vector")
    name = f"{module.path}/{SINGLE}"
    if name not in folder:
        raise GGToolsError(f"{folder} has no {name}, and pickles are never loaded")
    stored = safetensors.read_file(folder.open(name)).tensors
    return {f"{dense_name(index)}.{n.removeprefix('linear.')}": t for n, t in stored.items()}


def _prompts(folder: Folder) -> dict[str, str]:
    prompts = _settings(folder, _MODEL_SETTINGS).section("prompts").values
    return {name: str(text) for name, text in prompts.items() if text}


def _notes(folder: Folder, modules: list[Module], context: int) -> list[str]:
    """What the caller of llama.cpp must do, since no key can."""
    notes = []
    transformer = _settings(folder, TRANSFORMER_SETTINGS)
    if prompts := _prompts(folder):
        shown = listing((f"{name} {text!r}" for name, text in prompts.items()), 4)
        notes.append(f"a GGUF holds no prompts, so put them before your texts yourself: {shown}")
    if transformer.section("modality_config").has("message"):
        notes.append(
            "sentence-transformers puts each text in the chat template, and llama.cpp does not: "
            "do so yourself"
        )
    if (longest := transformer.count("max_seq_length", context)) < context:
        notes.append(f"sentence-transformers cuts texts at {longest:,} tokens; llama.cpp does not")
    if all(module.kind != "Normalize" for module in modules):
        notes.append("the model's vectors are not normalized, but llama.cpp's are by default")
    if size := _settings(folder, _MODEL_SETTINGS).count("truncate_dim", 0, least=0):
        notes.append(f"sentence-transformers keeps {size} values of a vector; llama.cpp gives all")
    return notes


def read_embedder(folder: Folder, modules: list[Module], context: int, notes: list[str]) -> Task:
    """For modules that hold a Pooling."""
    stated = settings_of(folder, next(each for each in modules if each.kind == "Pooling"))
    pooling = _pooling(stated)
    if pooling != "last" and not stated.flag("include_prompt", True) and _prompts(folder):
        raise stated.error("include_prompt", "but llama.cpp pools over the prompt too")
    dense = [module for module in modules if module.kind == "Dense"]
    tensors: dict[str, Tensor] = {}
    for index, module in enumerate(dense):
        tensors |= _dense_tensors(folder, module, index)
    notes += _notes(folder, modules, context)
    unheld = {key: folder.json(name).get(key) for name, keys in UNHELD_KEYS.items() for key in keys}
    unheld["normalizes"] = any(module.kind == "Normalize" for module in modules)
    return Task(
        pooling,
        dense_sizes=tuple(settings_of(folder, each).count("out_features") for each in dense),
        tensors=tensors,
        unheld=unheld,
        lowercase=_settings(folder, TRANSFORMER_SETTINGS).flag("do_lower_case"),
    )
