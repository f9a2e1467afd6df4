"""An embedder's or a reranker's task from its file, and the sentence-transformers files for it."""

from typing import Any

from ggtools.formats.header import Header
from ggtools.formats.key_types import POOLING_TYPES
from ggtools.source import modules
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.source.task import MODULES, Pooling, Task, dense_name
from ggtools.tensors import Tensor

_POOLINGS: tuple[Pooling, ...] = ("mean", "cls", "last", "rank")
_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "last": "lasttoken"}
"""In the older spelling, which every release of sentence-transformers reads."""
_DENSE = ("dense_2", "dense_3")


def read_task(header: Header) -> Task | None:
    number = header.count("pooling_type", 0)
    pooling = next((each for each in _POOLINGS if POOLING_TYPES.index(each) == number), None)
    if pooling is None and "cls.output.weight" in header.tensors:
        pooling = "rank"  # llama.cpp's converter leaves that to --rerank.
    if pooling is None:
        return None
    if pooling == "rank":
        labels = header.items("classifier.output_labels", default=[]) or ["LABEL_0"]
        return Task(pooling, tuple(labels))
    tensors = {
        f"{dense_name(index)}.{part}": header.tensors[f"{name}.{part}"]
        for index, name in enumerate(_DENSE)
        for part in ("weight", "bias")
        if f"{name}.{part}" in header.tensors
    }
    sizes = tuple(tensor.rows for name, tensor in tensors.items() if name.endswith("weight"))
    return Task(pooling, dense_sizes=sizes, tensors=tensors)


def classifier_settings(config: Config, task: Task) -> dict[str, Any]:
    """What config.json must say for transformers to load the head."""
    stem = config.class_name.partition("For")[0].removesuffix("Model")
    return {
        "architectures": [f"{stem}ForSequenceClassification"],
        "id2label": dict(enumerate(task.labels)),
        "label2id": {label: index for index, label in enumerate(task.labels)},
    }


def dense_folder(index: int) -> str:
    return f"{index + 2}_Dense"


def take_dense(tensors: dict[str, Tensor], index: int) -> dict[str, Tensor]:
    """Removes one module's tensors from the model's, and names them as its own file does."""
    prefix = dense_name(index)
    own = [name for name in tensors if name.startswith(f"{prefix}.")]
    return {name.replace(prefix, "linear"): tensors.pop(name) for name in own}


def module_files(config: Config, task: Task, kept: Settings) -> dict[str, Any]:
    """Each JSON file's name and content. `kept` is the source's `Task.unheld`, if known."""
    flags = {f"pooling_mode_{flag}": name == task.pooling for name, flag in _FLAGS.items()}
    width = config.hidden_size
    files: dict[str, Any] = {"1_Pooling/config.json": {"word_embedding_dimension": width, **flags}}
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    for index, size in enumerate(task.dense_sizes):
        kinds[dense_folder(index)] = "Dense"
        files[f"{dense_folder(index)}/config.json"] = {
            "in_features": width,
            "out_features": size,
            "bias": f"{dense_name(index)}.bias" in task.tensors,
            "activation_function": "torch.nn.modules.linear.Identity",
        }
        width = size
    if kept.flag("normalizes", True):
        kinds[f"{len(kinds)}_Normalize"] = "Normalize"
    files[MODULES] = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(kinds.items())
    ]
    for name, keys in modules.UNHELD_KEYS.items():
        if values := {key: kept.values[key] for key in keys if kept.has(key)}:
            files[name] = values
    return files
