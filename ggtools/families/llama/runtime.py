"""After llama.cpp's src/models/llama.cpp, which also runs Mistral and Mixtral."""

from ggtools.families.common.runtime import Graph


class Llama(Graph):
    architecture = "llama"
    adjacent_pairs = True
    loads_all_biases = True
    loads_experts = True
    loads_rope_factors = True
