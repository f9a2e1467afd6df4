"""Where tokenizer.json is not the last word: transformers' classes rebuild some of its rules.

After models/auto/tokenization_auto.py and tokenization_utils_tokenizers.py. Not every class is
followed. GPT2Tokenizer and LlamaTokenizer are named by many models that were trained, under
transformers 4, with the rules in their tokenizer.json.
"""

from dataclasses import replace

from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.source.tokenizer.pieces import (
    LLAMA3_SPLIT,
    PREPEND_SPACE,
    QWEN2_SPLIT,
    QWEN35_SPLIT,
    TEKKEN_SPLIT,
    Pieces,
    Step,
    byte_step,
    metaspace_step,
    split_step,
)

_QWEN_SPLITS = {"qwen2tokenizer": QWEN2_SPLIT, "qwen3_5tokenizer": QWEN35_SPLIT}
_MISTRALS = ("mistral", "mistral3", "ministral3")
_LEAST_TEKKEN_TOKENS = 100_000


def _class_name(config: Settings, model: Config) -> str:
    declared = config.word("tokenizer_class", "").removesuffix("fast")
    if model.model_type.startswith("qwen3_5"):
        # The released models name Qwen2's class, and hold its pattern, by mistake.
        trusted = declared and not model.wrapper and model.model_type == "qwen3_5_text"
        return declared if trusted else "qwen3_5tokenizer"
    return declared


def _pattern(pieces: Pieces) -> object:
    pattern = pieces.pre_tokenizers[0].get("pattern") if pieces.pre_tokenizers else None
    return pattern.get("Regex") if isinstance(pattern, dict) else None


def _is_tekken_with_llamas_pattern(pieces: Pieces, config: Settings, model: Config) -> bool:
    """Mistral Small 3.1's fault. transformers warns of it, and mends it only on request."""
    if (model.wrapper or model.model_type) not in _MISTRALS or _pattern(pieces) != LLAMA3_SPLIT:
        return False
    # A vocabulary that was really made with Llama 3's pattern has tokens of several digits.
    single_digits = len(pieces.ids) > _LEAST_TEKKEN_TOKENS and "00" not in pieces.ids
    has_markers = any(entry.get("content") == "[INST]" for entry in pieces.added)
    return config.flag("fix_mistral_regex", single_digits or has_markers)


def _llamas_metaspace(config: Settings) -> Step:
    return metaspace_step("always" if config.flag("legacy") else "first")


def _with_llamas_spaces(pieces: Pieces, config: Settings) -> Pieces:
    """The settings that transformers 4 and 5 both obey."""
    prefix = config.flag("add_prefix_space", pieces.adds_leading_space)
    legacy = config.flag("legacy", True)
    only_first = prefix and not legacy and pieces.sentencepiece is not None
    if prefix == pieces.adds_leading_space and not only_first:
        return pieces
    return replace(
        pieces,
        normalizers=[step for step in pieces.normalizers if step != PREPEND_SPACE],
        pre_tokenizers=[_llamas_metaspace(config) if prefix else metaspace_step("never")],
    )


def _with_qwens_rules(pieces: Pieces, pattern: str) -> Pieces:
    steps = [split_step(pattern), byte_step(False)]
    return replace(pieces, normalizers=[{"type": "NFC"}], pre_tokenizers=steps, ignore_merges=False)


def _is_qwens(pieces: Pieces, config: Settings, model: Config) -> bool:
    """A tokenizer that is Qwen's neither by its class nor by its pattern is the author's own."""
    declared = config.word("tokenizer_class", "").startswith("qwen")
    heeded = model.model_type.startswith(("qwen", "llama"))
    return heeded and (declared or _pattern(pieces) == QWEN2_SPLIT)


def corrected(pieces: Pieces, config: Settings, model: Config) -> tuple[Pieces, str]:
    """The rules that the model goes by and, if they are not the file's, on whose word."""
    name = _class_name(config, model)
    if pieces.byte_fallback:
        # Mistral's and Phi-3's types make transformers read tokenizer.json as it stands.
        applies = model.model_type == "llama" or pieces.sentencepiece is not None
        if name == "llamatokenizer" and applies:
            return _with_llamas_spaces(pieces, config), "tokenizer_config.json"
    elif _is_tekken_with_llamas_pattern(pieces, config, model):
        steps = [split_step(TEKKEN_SPLIT), *pieces.pre_tokenizers[1:]]
        return replace(pieces, pre_tokenizers=steps), "transformers' fix_mistral_regex"
    elif (pattern := _QWEN_SPLITS.get(name)) and _is_qwens(pieces, config, model):
        rebuilt = pieces if _pattern(pieces) == pattern else _with_qwens_rules(pieces, pattern)
        return rebuilt, "transformers' class for Qwen"
    return pieces, ""


def unfollowed(pieces: Pieces, config: Settings, model: Config) -> Pieces | None:
    """The rules that transformers 5 imposes on a model that was not trained with them."""
    if pieces.byte_fallback:
        is_llamas = model.model_type == "llama" and _class_name(config, model) == "llamatokenizer"
        if is_llamas and PREPEND_SPACE in pieces.normalizers:
            return replace(pieces, normalizers=[], pre_tokenizers=[_llamas_metaspace(config)])
    elif model.model_type == "qwen2" and _pattern(pieces) != QWEN2_SPLIT:
        return _with_qwens_rules(pieces, QWEN2_SPLIT)
    return None
