"""Builds a model as llama.cpp would, from standard keys and GGUF's tensor names.

Facts that no file holds, such as each architecture's RoPE layout, are taken from
llama.cpp's src/models/, never from our converter.
"""

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header
from ggtools.model.from_gguf import gemma, gpt, llama, qwen
from ggtools.model.from_gguf.graph import Graph
from ggtools.model.network import Model

GRAPHS: dict[str, type[Graph]] = llama.GRAPHS | qwen.GRAPHS | gemma.GRAPHS | gpt.GRAPHS


def build(checkpoint: Checkpoint) -> Model:
    """Raises UnloadableError for whatever would stop llama.cpp loading the file."""
    header = Header(checkpoint)
    if header.architecture not in GRAPHS:
        raise GGToolsError(
            f"{checkpoint.name} has the architecture {header.architecture}, which ggtools cannot "
            f"run. Known: {', '.join(GRAPHS)}"
        )
    graph = GRAPHS[header.architecture](header)
    model = graph.model()
    graph.check_all_used()
    return model
