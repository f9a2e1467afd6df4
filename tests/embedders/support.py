"""Tiny embedders and rerankers, and what sentence-transformers and llama.cpp make of them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tests.support import fast, oracles
from tests.support.files import change_json
from tests.support.tokenizers_ import CORPUS, save_byte_level

TEXTS = [
    "The river rises in Germany, and flows east through ten countries to the sea.",
    "def mean(values): return sum(values) / len(values)",
    "Café prices fell by 12% in 1991",
    "Hello",
]
PAIRS = [("Where does the river rise?", text) for text in TEXTS]
_SIZES = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
_NO_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
SETTINGS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": _NO_IDS | {"local_attention": 8, "pad_token_id": 1},
    "nomic_bert": {},
    "qwen3": _DECODER,
    "llama": _DECODER,
    "gemma3_text": _DECODER
    | {
        "query_pre_attn_scalar": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "use_bidirectional_attention": True,
    },
}
_MARKS = ["<s>", "<pad>", "</s>", "<unk>"]


def _save(folder, tokenizer, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_wordpiece(folder, lowercase=True):
    tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=lowercase)
    tokenizer.train_from_iterator(CORPUS, vocab_size=1000, limit_alphabet=300, show_progress=False)
    tokenizer.save_model(str(folder))
    tokenizer = tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=lowercase)
    _save(folder, tokenizer, tokenizer_class="BertTokenizer", do_lower_case=lowercase)


def _save_like_roberta(folder, tokenizer):
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    _save(folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", pad_token="<pad>")


def save_unigram(folder):
    table = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_normalizer_spec()
    spec = oracles.library("sentencepiece.sentencepiece_model_pb2").NormalizerSpec.FromString(table)
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Precompiled(spec.precompiled_charsmap)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.UnigramTrainer(
        vocab_size=1000, special_tokens=_MARKS, unk_token="<unk>", show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    _save_like_roberta(folder, tokenizer)


def save_roberta_bpe(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=_MARKS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    _save_like_roberta(folder, tokenizer)


def save_decoders(folder, appends=True):
    """As Qwen3-Embedding's: the token that it appends is not its eos_token."""
    save_byte_level(folder, "qwen2", size=1000)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    spec = json.loads(tokenizer.to_str())
    for word in ("yes", "no"):
        spec["model"]["vocab"].setdefault(word, len(spec["model"]["vocab"]))
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    if appends:
        end = "<|endoftext|>"
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {end}", special_tokens=[(end, tokenizer.token_to_id(end))]
        )
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    _save(folder, tokenizer, tokenizer_class="PreTrainedTokenizerFast", **roles)


def save_model(folder, model_type, save_tokenizer, head="", **changes):
    """`head` ends the name of an Auto class, as in "ForCausalLM"."""
    torch, transformers = oracles.library("torch"), oracles.library("transformers")
    torch.manual_seed(0)
    settings = _SIZES | SETTINGS[model_type] | changes
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.data = weight.data + 0.1 * noise if weight.ndim == 1 else 0.12 * noise
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def add_modules(folder, pooling, dense=(), bias=False):
    """As releases of sentence-transformers before 5.4 save them."""
    from safetensors.numpy import save_file

    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{m}": m == pooling for m in ("cls_token", "mean_tokens", "lasttoken")}
    config = oracles.library("transformers").AutoConfig.from_pretrained(folder)
    width = config.get_text_config().hidden_size
    change_json(folder / "1_Pooling" / "config.json", word_embedding_dimension=width, **flags)
    random = np.random.default_rng(0)
    for size in dense:
        path = folder / f"{len(kinds)}_Dense"
        kinds[path.name] = "Dense"
        path.mkdir()
        shapes = {"linear.weight": (size, width)} | ({"linear.bias": (size,)} if bias else {})
        tensors = {name: random.standard_normal(shape, "f4") for name, shape in shapes.items()}
        save_file(tensors, path / "model.safetensors")
        linear = {"bias": bias, "activation_function": "torch.nn.modules.linear.Identity"}
        change_json(path / "config.json", in_features=width, out_features=size, **linear)
        width = size
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def llama_outputs(model, inputs):
    """llama.cpp's ids, and its vectors or scores. An input is a text, or a query and a document."""
    oracles.linux_only("libllama.so")
    library = Path(oracles.program("llama-tokenize")).with_name("libllama.so")
    command = [sys.executable, "-S", Path(__file__).with_name("libllama.py"), library, model]
    done = subprocess.run(
        command, input=json.dumps(inputs).encode(), capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    ids, outputs = json.loads(done.stdout)
    return ids, np.array(outputs)


def their_vectors(folder, texts):
    """sentence-transformers' ids and vectors."""
    model = oracles.library("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    return model.tokenizer(list(texts))["input_ids"], model.encode(list(texts), batch_size=1)


def their_scores(folder, sequences, types=None):
    torch, transformers = oracles.library("torch"), oracles.library("transformers")
    loader = transformers.AutoModelForSequenceClassification
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    rows = []
    for index, ids in enumerate(sequences):
        typed = {"token_type_ids": torch.tensor([types[index]])} if types else {}
        rows.append(model.eval()(torch.tensor([ids]), **typed).logits[0].detach().numpy())
    return np.array(rows)


def cosines(first, second):
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(axis=1) / lengths


def hub_embedder(name, *more_files):
    """A real model's folder, with its modules, from the hub's cache."""
    fast.skip_if_enabled("an oracle")
    import huggingface_hub

    wanted = {
        "allow_patterns": ["*.json", "model.safetensors", *more_files],
        "ignore_patterns": "o*/*",
    }
    try:
        return Path(huggingface_hub.snapshot_download(name, **wanted))
    except Exception as error:
        return oracles.unavailable(f"{name} ({type(error).__name__})")
