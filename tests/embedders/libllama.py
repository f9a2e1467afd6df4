"""Current llama.cpp's ids and pooled outputs, through libllama: its examples are not built.

Run as a script, so that an abort in llama.cpp fails one test. The layouts follow include/llama.h.
"""

import ctypes as c
import json
import sys

_FLASH_ATTENTION_OFF = 0
_RANK = 4
_TOKENS = 512


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class ModelParams(c.Structure):
    _fields_ = (("unread", c.c_uint64 * 64),)


class ContextParams(c.Structure):
    _fields_ = (
        *_fields(c.c_uint32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq outputs outputs_per_seq"),
        *_fields(c.c_int32, "n_threads n_threads_batch type rope pooling attention flash"),
        ("unread", c.c_uint64 * 64),
    )


class Batch(c.Structure):
    _fields_ = (("n_tokens", c.c_int32), *_fields(c.c_void_p, "token embd pos n_seq seq logits"))


class Llama:
    def __init__(self, library, path):
        self.library = c.CDLL(library)
        self.call("llama_backend_init", None)
        defaults = self.call("llama_model_default_params", ModelParams)
        self.model = self.pointer("llama_model_load_from_file", path.encode(), defaults)
        self.vocab = self.pointer("llama_model_get_vocab", self.model)
        params = self.call("llama_context_default_params", ContextParams)
        params.n_ctx = params.n_batch = params.n_ubatch = _TOKENS
        params.n_threads = params.n_threads_batch = 1
        params.flash = _FLASH_ATTENTION_OFF
        self.params = params

    def call(self, name, result, *arguments):
        function = getattr(self.library, name)
        function.restype = result
        return function(*arguments)

    def pointer(self, name, *arguments):
        address = self.call(name, c.c_void_p, *arguments)
        assert address, name
        return c.c_void_p(address)

    def ids(self, text, wrapped):
        data, out = text.encode(), (c.c_int32 * _TOKENS)()
        arguments = self.vocab, data, len(data), out, _TOKENS, c.c_bool(wrapped), c.c_bool(True)
        return out[: self.call("llama_tokenize", c.c_int32, *arguments)]

    def mark(self, role):
        is_added = self.call(f"llama_vocab_get_add_{role}", c.c_bool, self.vocab)
        return [self.call(f"llama_vocab_{role}", c.c_int32, self.vocab)] if is_added else []

    def pair_ids(self, query, document):
        """As format_prompt_rerank, in tools/server/."""
        if template := self.call("llama_model_chat_template", c.c_char_p, self.model, b"rerank"):
            return self.ids(template.decode().format(query=query, document=document), False)
        first = self.mark("bos") + self.ids(query, False) + self.mark("eos")
        return first + self.mark("sep") + self.ids(document, False) + self.mark("eos")

    def outputs(self, sequences):
        context = self.pointer("llama_init_from_model", self.model, self.params)
        self.call("llama_set_embeddings", None, context, c.c_bool(True))
        ranks = self.call("llama_pooling_type", c.c_int, context) == _RANK
        size = self.call(f"llama_model_n_{'cls' if ranks else 'embd'}_out", c.c_int32, self.model)
        for ids in sequences:
            memory = c.c_void_p(self.call("llama_get_memory", c.c_void_p, context))
            self.call("llama_memory_clear", None, memory, c.c_bool(True))
            tokens = (c.c_int32 * len(ids))(*ids)
            batch = self.call("llama_batch_get_one", Batch, tokens, len(ids))
            assert self.call("llama_decode", c.c_int32, context, batch) == 0
            yield self.call("llama_get_embeddings_seq", c.POINTER(c.c_float), context, 0)[:size]


def main():
    llama = Llama(*sys.argv[1:])
    inputs = json.load(sys.stdin)
    ids = [llama.ids(x, True) if isinstance(x, str) else llama.pair_ids(*x) for x in inputs]
    json.dump([ids, list(llama.outputs(ids))], sys.stdout)


if __name__ == "__main__":
    main()
