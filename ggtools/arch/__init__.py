"""How each model family maps to GGUF and back: names, shapes, rearrangements and keys.

The verifier never imports this package, so a mistake here cannot hide from it.
"""

from ggtools.arch import gemma, gemma4, gpt2, gpt_oss, llama, phi3, qwen, qwen35
from ggtools.arch.family import Family

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in (llama, qwen, qwen35, gemma, gemma4, phi3, gpt2, gpt_oss)
    for family in module.FAMILIES
}
