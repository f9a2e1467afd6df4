"""Peak memory with a vocabulary of 256,000 tokens, in each form that a folder can hold it."""

import base64
import json
import random
import shutil

from ggtools.tokenizer.byte_level.alphabet import as_letters
from tests.benchmark import synthetic
from tests.benchmark.harness import row, table
from tests.support.places import ROOT
from tests.support.tokenizers_ import GPT4O, TEKKEN
from tests.tokenizer.released import BYTES, sequence

SIZE = 256_000
SPECIAL = 1000
FILES = ("tokenizer.json", "tekken.json", "tiktoken.model")
_LONGEST = 16


def ranked_tokens(count):
    """Parts of random words. They have about 7 bytes and 3 merges each; Llama 3's have 2."""
    generator = random.Random(0)
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(tokens) < count:
        word = bytes(generator.choices(b" etaoinshrdlu\xd0\xb0", k=generator.randint(6, _LONGEST)))
        cut = generator.randint(2, len(word) - 2)
        for part in (word[:cut], word[cut:]):
            tokens |= dict.fromkeys(part[:end] for end in range(2, len(part) + 1))
        tokens[word] = None
    return list(tokens)[:count]


def _tokenizer_json(tokens):
    ids = {as_letters(token): index for index, token in enumerate(tokens)}
    cuts = ([token[:cut], token[cut:]] for token in ids for cut in range(1, len(token)))
    merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    # One character beyond U+FFFF makes Python hold the file's whole text at four bytes each.
    added = [{"id": len(ids), "content": "<🙂>", "special": True}]
    model = {"type": "BPE", "ignore_merges": True, "vocab": ids, "merges": merges}
    document = {"added_tokens": added, "pre_tokenizer": sequence([GPT4O, BYTES]), "model": model}
    return json.dumps(document, indent=2, ensure_ascii=False)


def _tekken_json(tokens):
    config = {"pattern": TEKKEN, "default_num_special_tokens": SPECIAL, "version": "v3"}
    vocabulary = [
        {
            "rank": rank,
            "token_bytes": base64.b64encode(token).decode(),
            "token_str": token.decode(errors="replace"),
        }
        for rank, token in enumerate(tokens)
    ]
    vocabulary[-1]["token_str"] = "🙂"
    return json.dumps({"config": config, "vocab": vocabulary}, indent=4, ensure_ascii=False)


def _tiktoken_model(tokens):
    return "".join(f"{base64.b64encode(t).decode()} {rank}\n" for rank, t in enumerate(tokens))


def vocabulary_folder(folder, name, tokens):
    """The sample's model, with an embedding of SIZE rows and this one tokenizer file."""
    config = json.loads((ROOT / "samples/mini-llama/config.json").read_text())
    synthetic.save(folder, config | {"vocab_size": SIZE}, sparse=True)
    writers = dict(zip(FILES, (_tokenizer_json, _tekken_json, _tiktoken_model), strict=True))
    (folder / name).write_text(writers[name](tokens), "utf-8")
    if name == "tiktoken.model":
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TikTokenTokenizer"}')
    return folder


def vocabularies(bench):
    table("A vocabulary of 256,000 tokens", "File", "Size", "Time", "Peak memory")
    tokens = ranked_tokens(SIZE - SPECIAL)
    for name in FILES:
        folder = vocabulary_folder(bench.work / "vocabulary", name, tokens)
        timing = bench.convert(folder, "--quant", "q8_0", repeats=1)
        row(f"`{name}`", f"{(folder / name).stat().st_size / 1e6:.0f} MB", timing, timing.memory)
        shutil.rmtree(folder)
