"""The refusal of a splitting rule that llama.cpp lacks, with the nearest one that it has."""

import json
from collections.abc import Sequence

from ggtools.errors import GGToolsError
from ggtools.tokenizer.byte_level.splitting import SPLITTINGS, Splitting
from ggtools.tokenizer.common.source import Step

_TRIAL_TEXT = (
    "It's 1234567, or so; they'LL say 'no'.\n\n    def camelCase(x_1):\r\n\treturn  [x, 25]/2 \n"
    "Caf\xe9 cafe\u0301 \u6570\u5b66\u3002\u30ab\u30ca abc\ud55c\uad6d  42 ...!\n/ the end  "
)
_LONGEST_SHOWN = 600


def _cuts(steps: Sequence[Step]) -> set[int]:
    """Where these steps end a word of the trial text."""
    import tokenizers

    document = {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    splitter = tokenizers.Tokenizer.from_str(json.dumps(document)).pre_tokenizer
    return {end for _, (_, end) in splitter.pre_tokenize_str(_TRIAL_TEXT)}


def _nearest(steps: Sequence[Step]) -> Splitting | None:
    try:
        own = _cuts(steps)
    except Exception:  # The library has no error type of its own.
        return None
    exact = [each for each in SPLITTINGS if not each.lacks and each.names != ("default",)]
    rough = [each for each in SPLITTINGS if each.lacks]
    return min(exact + rough, key=lambda each: len(own ^ _cuts(each.steps)))


def _shown(step: Step) -> str:
    pattern = step.get("pattern")
    if isinstance(pattern, dict) and step.get("behavior") == "Isolated":
        return json.dumps(pattern.get("Regex", pattern), ensure_ascii=False)
    if step.get("type") == "ByteLevel":
        return "ByteLevel" if step.get("use_regex", True) else "ByteLevel without its regex"
    return json.dumps(step, ensure_ascii=False)


def refusal(steps: Sequence[Step]) -> GGToolsError:
    spellers = [step for step in steps if step.get("type") == "ByteLevel"]
    ids_only = "--no-tokenizer makes a file that takes token ids only"
    if not spellers:
        return GGToolsError(
            "the tokenizer is BPE with neither a ByteLevel pre-tokenizer nor byte_fallback, which "
            f"is not supported. {ids_only}"
        )
    if any(step.get("add_prefix_space") for step in spellers):
        return GGToolsError(
            "the ByteLevel pre-tokenizer has add_prefix_space, which llama.cpp's byte-level BPE "
            "lacks. Set it to false in the tokenizer's files, and start each text with a space"
        )
    rule = ", then ".join(map(_shown, steps))
    if len(rule) > _LONGEST_SHOWN:
        rule = rule[:_LONGEST_SHOWN] + "..."
    problem = f"no pre-tokenizer of llama.cpp is known to split text by {rule}"
    if (nearest := _nearest(steps)) is None:
        return GGToolsError(f"{problem}. {ids_only}")
    return GGToolsError(
        f"{problem}. The nearest is {nearest.names[0]} ({nearest.model}): to accept its ids, put "
        f"that pre_tokenizer in tokenizer.json. Or {ids_only}"
    )
