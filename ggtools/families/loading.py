"""Tells a model's family from its config.json, and opens the model as one of that family."""

from collections.abc import Mapping
from typing import Any

from ggtools import families
from ggtools.errors import GGToolsError, listing
from ggtools.files import StrPath
from ggtools.formats.folder import Folder
from ggtools.source import purpose, trained
from ggtools.source.config import Config, Wrapper, class_stem
from ggtools.source.loading import Source, load_weights, open_folder, read_config_json
from ggtools.source.settings import Settings


class UnknownFamilyError(GGToolsError):
    """config.json names a model_type that no lineage has."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}. If llama.cpp runs it, ggtools can quantize the GGUF file that "
            "convert_hf_to_gguf.py makes of it"
        )
        self.finding = finding


def config_classes() -> dict[str, type[Config]]:
    """By model_type. This imports every lineage."""
    return {each.model_type: each for each in families.registered("config", Config)}


def config_class(model_type: str) -> type[Config]:
    found = families.find("config", Config, model_type)
    assert found, f"no config.py has the model_type {model_type}"
    return found


def model_types() -> list[str]:
    """Those of text models and of the wrappers around them. This imports every lineage."""
    return [
        *config_classes(),
        *(each.model_type for each in families.registered("config", Wrapper)),
    ]


def _find(model_type: str, settings: Settings) -> type[Config] | type[Wrapper] | None:
    found = families.find("config", object, model_type)
    if found is None or issubclass(found, Config):
        return found
    assert issubclass(found, Wrapper)
    if settings.has("text_config") or not found.needs_text_config:
        return found
    return families.find("config", Config, f"{model_type}_text")


def _stem_of_listed_class(settings: Settings) -> str | None:
    classes = settings.items("architectures", str)
    return class_stem(classes[0]) if classes else None


def _type_of_listed_class(settings: Settings) -> str:
    stem = _stem_of_listed_class(settings)
    known = families.registered("config", Config, stem or "")
    return next((each.model_type for each in known if class_stem(each.class_name) == stem), "")


def _unsupported(settings: Settings) -> str:
    """Says what the model is."""
    classes = settings.items("architectures", str)
    kind = "an encoder-decoder model" if settings.flag("is_encoder_decoder") else "a family"
    named = f" ({classes[0][:80]})" if classes else ""
    return str(settings.error("model_type", f"{kind}{named} that ggtools cannot convert"))


def _stated_family(settings: Settings, default: str = "") -> type[Config] | type[Wrapper]:
    if not settings.has("model_type"):
        default = default or _type_of_listed_class(settings)
    found = _find(settings.word("model_type", default), settings)
    if found is None:
        raise UnknownFamilyError(_unsupported(settings))
    return found


def _text_values(outer: Settings, wrapper: type[Wrapper]) -> dict[str, Any]:
    text = outer.section("text_config")
    key = "tie_word_embeddings"
    return {**text.values, key: outer.flag(key, text.flag(key, wrapper.tied))}


def _unwrapped(outer: Settings, wrapper: type[Wrapper]) -> Config:
    text = outer.section("text_config")
    found = _stated_family(text, wrapper.text_type)
    if not issubclass(found, Config):
        raise text.error("model_type", "which is not a text model")
    return found(_text_values(outer, wrapper), outer, wrapper)


def _assumed(outer: Settings, family: str) -> Config:
    """Whatever config.json calls the model, and its text model."""
    found = _find(family.strip().lower(), outer)
    if found is None:
        import difflib

        nearest = listing(difflib.get_close_matches(family.lower(), model_types(), cutoff=0))
        raise GGToolsError(f"unknown family {family!r}; the nearest names are {nearest}")
    if issubclass(found, Config):
        if outer.has("text_config"):
            raise outer.error("text_config", f"so --family needs a multimodal type, not {family}")
        return found(outer.values, outer, is_assumed=True)
    text = outer.section("text_config")
    stated = families.find("config", Config, text.word("model_type", found.text_type))
    inner = stated or config_class(found.text_type)
    return inner(_text_values(outer, found), outer, found, is_assumed=True)


def parse_config(
    values: Mapping[str, Any], origin: str = "config.json", family: str | None = None
) -> Config:
    """`family` is a model_type to take in place of the stated one."""
    outer = Settings(values, origin)
    if family is not None:
        return _assumed(outer, family)
    found = _stated_family(outer)
    if not issubclass(found, Config):
        return _unwrapped(outer, found)
    if _stem_of_listed_class(outer) not in (None, class_stem(found.class_name)):
        raise outer.error("architectures", f"which is not a class of model_type {found.model_type}")
    return found(values, outer)


def read_config(folder: Folder, family: str | None = None, task: str | None = None) -> Config:
    """That of the model which the folder leads to, if it is an adapter or a training run."""
    model, extra = trained.model_and_adapter(folder, stream=True, notes=[])
    config = purpose.ask(parse_config(read_config_json(model), family=family), task)
    purpose.settle_task(config, [model, extra] if extra else [model])
    return config


def load_source(
    folder: Folder,
    adapter: StrPath | None = None,
    stream: bool = False,
    dry_run: bool = False,
    family: str | None = None,
    task: str | None = None,
) -> Source:
    notes: list[str] = []
    model, extra = trained.model_and_adapter(folder, stream, notes)
    config = read_config(model, family, task)
    if adapter is not None:
        if extra is not None:
            raise GGToolsError(f"{extra} is an adapter, so it cannot be the base of {adapter}")
        extra = trained.chosen_checkpoint(open_folder(adapter, stream), notes)
    return load_weights(model, config, extra, dry_run, notes)


def refuse_family_for_file(file: object, family: str | None) -> None:
    if family is not None:
        raise GGToolsError(f"{file} states its own architecture; --family needs a model's folder")
