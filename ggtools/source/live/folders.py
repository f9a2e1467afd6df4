"""The folders of a model in memory: its base with the tokenizer, and its adapter."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggtools.arguments import Pretrained
from ggtools.errors import GGToolsError
from ggtools.formats.folder import SINGLE, LocalFolder
from ggtools.formats.memory import Items, MemoryFolder
from ggtools.source.adapters.peft_settings import CONFIG, WEIGHTS
from ggtools.source.live import adapters
from ggtools.source.live.modules import contents_of, transformers_model
from ggtools.source.live.tensors import SAVE_INSTEAD, TorchItems, is_a
from ggtools.source.loading import HEAD


def _json(values: Mapping[str, Any]) -> bytes:
    """PEFT keeps some lists as sets, which only the tensors' names need tell."""
    return json.dumps(values, default=str).encode()


def _config(model: Any) -> dict[str, Any]:
    """As save_pretrained would write it, which sets two keys in the model's own config."""
    values: dict[str, Any] = json.loads(model.config.to_json_string())
    method = (values.get("quantization_config") or {}).get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":  # The others' kernels may reorder the weights as they load them.
        raise GGToolsError(f"the model is quantized by {method}. {SAVE_INSTEAD}")
    return values | {
        "architectures": [type(model).__name__.removeprefix("FSDP")],
        "dtype": str(model.dtype).removeprefix("torch."),
    }


def _title(model: Any) -> str:
    """The name of what it was loaded from, without the user's path."""
    origin = str(model.config.name_or_path)
    if os.path.isdir(origin):
        return LocalFolder(origin).title
    return Path(origin).name or type(model).__name__


def _saved_files(tokenizer: Pretrained) -> dict[str, bytes]:
    if not is_a(tokenizer, "PreTrainedTokenizerBase") and not is_a(tokenizer, "ProcessorMixin"):
        raise GGToolsError(
            f"tokenizer is a {type(tokenizer).__name__}, not a tokenizer or processor of "
            "transformers"
        )
    with tempfile.TemporaryDirectory(prefix="ggtools-") as place:
        tokenizer.save_pretrained(place)
        files = filter(Path.is_file, Path(place).rglob("*"))
        return {path.relative_to(place).as_posix(): path.read_bytes() for path in files}


def _items(tensors: Mapping[str, Any]) -> dict[str, Items]:
    return {name: TorchItems(name, tensor) for name, tensor in tensors.items()}


def _without_tied_head(weights: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """It would be found equal to the embedding anyway, but only by reading both."""
    others = {name: tensor for name, tensor in weights.items() if name != HEAD}
    is_shared = any(tensor is weights.get(HEAD) for tensor in others.values())
    return others if is_shared and config.get("tie_word_embeddings") else weights


def folders_of(
    wrapped: object, tokenizer: Pretrained | None, adapter_apart: bool
) -> tuple[MemoryFolder, MemoryFolder | None]:
    """The second is None unless an adapter takes part in the forward pass.

    `adapter_apart`: the adapter is to be written without its base.
    """
    model = transformers_model(wrapped)
    name = type(model).__name__
    config = _config(model)
    contents = contents_of(model)
    weights = _items(_without_tied_head(contents.weights, config))
    files = {} if tokenizer is None else _saved_files(tokenizer)
    files["config.json"] = _json(config)
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    base = MemoryFolder(name, _title(model), {**files, SINGLE: weights})

    adapter = None
    if contents.tuned or contents.copies:
        settings, tensors = adapters.as_one_adapter(model, contents)
        own: dict[str, Any] = {CONFIG: _json(settings), WEIGHTS: _items(tensors)}
        adapter = MemoryFolder(f"adapter of {name}", f"{base.title}-LoRA", own)
    if adapter_apart:
        adapters.check_stands_alone(model, contents)
    return base, adapter
