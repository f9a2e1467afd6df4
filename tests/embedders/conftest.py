import shutil
from functools import partial

import pytest

from tests.embedders import support
from tests.embedders.support import add_modules, save_model

cased = partial(support.save_wordpiece, lowercase=False)
unended = partial(support.save_decoders, appends=False)
SCORING = "ForSequenceClassification"


def embedder(model_type, tokenizer, pooling, head="", dense=(), bias=False, **changes):
    def make(folder):
        save_model(folder, model_type, tokenizer, head, **changes)
        return add_modules(folder, pooling, dense, bias)

    return make


def reranker(model_type, tokenizer, head=SCORING, **changes):
    return lambda folder: save_model(folder, model_type, tokenizer, head, **changes)


EMBEDDERS = {
    "bert": embedder("bert", support.save_wordpiece, "mean_tokens"),
    "bert-cased": embedder("bert", cased, "cls_token", "ForMaskedLM"),
    "bert-unigram": embedder("bert", support.save_unigram, "mean_tokens"),
    "roberta": embedder("roberta", support.save_roberta_bpe, "mean_tokens", "ForMaskedLM"),
    "xlm-roberta": embedder("xlm-roberta", support.save_unigram, "cls_token"),
    "roberta-wordpiece": embedder("roberta", cased, "mean_tokens", pad_token_id=0),
    "modernbert": embedder("modernbert", support.save_roberta_bpe, "mean_tokens", "ForMaskedLM"),
    "nomic": embedder("nomic_bert", support.save_wordpiece, "mean_tokens"),
    "qwen3": embedder("qwen3", support.save_decoders, "lasttoken"),
    "qwen3-head": embedder("qwen3", support.save_decoders, "lasttoken", "ForCausalLM"),
    "qwen3-dense": embedder("qwen3", support.save_decoders, "lasttoken", dense=[32], bias=True),
    "llama": embedder("llama", unended, "mean_tokens"),
    "gemma": embedder("gemma3_text", support.save_decoders, "mean_tokens", dense=[96, 64]),
}
RERANKERS = {
    "bert-scores": reranker("bert", support.save_wordpiece, num_labels=1),
    "xlm-roberta-scores": reranker("xlm-roberta", support.save_unigram, num_labels=3),
    "modernbert-scores": reranker("modernbert", support.save_roberta_bpe, num_labels=1),
    "modernbert-mean": reranker("modernbert", cased, num_labels=1, classifier_pooling="mean"),
}
_DECODERS = {
    "qwen3-scores": reranker("qwen3", unended, num_labels=1),
    "qwen3-chat": reranker("qwen3", unended, "ForCausalLM"),
}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A case's tiny model, made once. Do not change it."""
    folders = {}

    def get(case):
        if case not in folders:
            make = (EMBEDDERS | RERANKERS | _DECODERS)[case]
            folders[case] = make(tmp_path_factory.mktemp("model"))
        return folders[case]

    return get


@pytest.fixture
def copied(made, tmp_path):
    return lambda case: shutil.copytree(made(case), tmp_path / "model")
