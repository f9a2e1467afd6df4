"""Pre-tokenizers as released models spell them, apart from the tables that they test.

Jais 2, K2 Horizon, Flint, Chameleon, Zonos 3 and the later Tekken are as llama.cpp's
src/llama-vocab.cpp quotes them.
"""
# ruff: noqa: E501

from ggtools.tokenizer.byte_level.pre_tokenizers import CASED_LETTERS
from tests.support.tokenizers_ import DEEPSEEK, GPT4O, LLAMA3, QWEN2, QWEN35, TEKKEN


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def kept(pattern):
    return split(pattern, "Removed", invert=True)


def sequence(steps):
    steps = [split(step) if isinstance(step, str) else step for step in steps]
    return {"type": "Sequence", "pretokenizers": steps}


GPT2 = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
BYTES = GPT2 | {"use_regex": False}
DIGITS = {"type": "Digits", "individual_digits": True}
NUMBERS = {"type": "Digits", "individual_digits": False}
PUNCTUATION = {"type": "Punctuation", "behavior": "Contiguous"}
BLOOM = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"
SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
KIMI = r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN_NUM3 = TEKKEN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")

EXACT = {
    "GPT-2": ("gpt-2", [GPT2]),
    "Command R": ("smollm", [DIGITS, GPT2]),
    "Chameleon": (
        "chameleon",
        [
            "<sentinel:[0-9]+>",
            "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z",
            "([\t\n]|    |  )",
            DIGITS,
            PUNCTUATION | {"behavior": "Isolated"},
            GPT2,
        ],
    ),
    "Granite 4": ("dbrx", [kept(LLAMA3), BYTES]),
    "Qwen2": ("qwen2", [QWEN2, BYTES]),
    "Ling": (
        "qwen2",
        [
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
            BYTES,
        ],
    ),
    "Qwen3.5": ("qwen35", [QWEN35, BYTES]),
    "Jais 2": (
        "jais-2",
        [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s{512}(?!\S)|\s{256}(?!\S)|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)|\s{16}(?!\S)|\s{8}(?!\S)|\s{4}(?!\S)|\s{1,2}(?!\S)|\s{1}",
            BYTES,
        ],
    ),
    "Seed-Coder": (
        "seed-coder",
        [
            "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
            BYTES,
        ],
    ),
    "K-EXAONE": (
        "exaone-moe",
        [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+",
            BYTES,
        ],
    ),
    "K2 Horizon": (
        "k2-horizon",
        [LLAMA3.replace(r"?\p{L}+", r"?(?:\p{L}|\p{M}|\u200C|\u200D)+"), BYTES],
    ),
    "MiniCPM5": ("minicpm5", [r"\p{N}{1,3}", LLAMA3.replace("{1,3}", "+"), BYTES]),
    "ufakzeka": ("ufakzeka", [QWEN2.partition(")|")[2], BYTES]),
    "DeepSeek-V3": ("deepseek-v3", [*DEEPSEEK, BYTES]),
    "Spark": (
        "spark2_5",
        [*DEEPSEEK[:2], DEEPSEEK[2].replace("[\r\n]*|\\s*[\r\n]+", "|[\r\n]"), DIGITS, BYTES],
    ),
    "Poro": ("bloom", [BLOOM, BYTES]),
    "Viking": ("viking", [BLOOM, DIGITS, BYTES]),
    "Zonos 3": ("zonos3", [r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)", BYTES]),
}
"""By model: the name that we write, and the steps. llama.cpp splits every text as these do."""

NEAR = {
    "Falcon": ("falcon", [PUNCTUATION, GPT2, NUMBERS, "[0-9][0-9][0-9]"]),
    "Falcon 3": ("falcon", [PUNCTUATION, GPT2, DIGITS]),
    "Falcon-H1": ("falcon-h1", [PUNCTUATION, TEKKEN, BYTES, "[0-9]"]),
    "Laguna": ("laguna", [split(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext"), QWEN2, BYTES]),
    "MiniMax-M2": ("gpt-4o", [kept(GPT4O), BYTES]),
    "Mistral NeMo": ("tekken", [TEKKEN, BYTES]),
    "later Tekken": ("tekken-num3", [TEKKEN_NUM3, BYTES]),
    "Tiny Aya": ("tiny_aya", [r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O, BYTES]),
    "Youtu": (
        "youtu",
        [
            "\\p{Hangul}+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|"
            + DEEPSEEK[1],
            GPT4O.replace("{1,3}", ""),
            BYTES,
        ],
    ),
    "Flint": (
        "flint",
        [
            *DEEPSEEK[:2],
            GPT4O.replace(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*", r" ?[\p{P}\p{S}]+[\r\n]*"),
            BYTES,
        ],
    ),
    "Kimi K2": ("kimi-k2", [KIMI, BYTES]),
    "DeepSeek LLM": (
        "deepseek-llm",
        [
            "[\r\n]",
            f"\\s?{CASED_LETTERS}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            SCRIPTS,
            DIGITS,
            BYTES,
        ],
    ),
    "DeepSeek Coder": (
        "deepseek-coder",
        ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", SCRIPTS, DIGITS, BYTES],
    ),
    "Trinity": (
        "afmoe",
        [
            NUMBERS,
            r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}",
            r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)",
            r"\A\p{Nd}{3}|\G\p{Nd}{3}",
            "(?:[\\u4E00-\\u9FFF\\u3040-\\u309F\\u30A0-\\u30FF\\u3400-\\u4DBF\uf900-\\uFAFF\\uFF65-\\uFF9F\\u2F00-\\u2FDF]+|[\\u0E00-\\u0E7F]+|[\\u0E80-\\u0EFF]+|[\\u1780-\\u17FF]+|[\\u1000-\\u109F\\uAA60-\\uAA7F\\uA9E0-\\uA9FF]+|[\\uAC00-\\uD7AF\\u1100-\\u11FF]+)",
            DEEPSEEK[2],
            BYTES,
        ],
    ),
    "SuperBPE": ("superbpe", [NUMBERS, r"(?=(\d{3})+(?!\d))", BYTES]),
}
"""Those to which llama.cpp only comes near."""
