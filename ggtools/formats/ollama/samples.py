"""Sample requests to Ollama's /api/chat, and the prompt that a model's own template gives each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ggtools.chat import ChatTemplate
from ggtools.errors import GGToolsError

Message: TypeAlias = dict[str, Any]

MARK = "Zq7"
"""In every value of a sample, so that none can pass for the template's own text."""

# A script is a conversation, a word for each message: `s` system, `u` user, `r` a tool's result.
# The assistant's words hold `t` for its thinking, `a` for its text and `c` for each call.
CHATS = ("u", "u a u", "u a u a u")
THOUGHTS = ("u ta u", "u ta u ta u")
TOOL_USES = (
    *(f"u {step} r {step} r a u {step} r {step} r" for step in ("c", "ac")),
    "u cc r r a u cc r r",
    "u c r u c r u",
)
THOUGHTFUL_TOOL_USES = tuple(
    f"u {step} r {step} r ta u {step} r {step} r" for step in ("tc", "tac")
)


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    tools: list[dict[str, Any]]
    think: bool | None
    """None for a model that Ollama does not know to think."""

    @property
    def system(self) -> str | None:
        first = self.messages[0]
        return first["content"] if first["role"] == "system" else None

    @property
    def continues(self) -> bool:
        """Whether the model is to go on with a reply that the request begins."""
        return bool(self.messages[-1]["role"] == "assistant")


def _tool(number: int) -> dict[str, Any]:
    """Its keys are in the order in which Ollama writes them."""
    city = {"type": "string", "description": 'Such as "Liège": <north>, or south & east'}
    unit = {"type": "string", "description": "A unit", "enum": ["C", "F"]}
    properties = {"city": city, "unit": unit}
    function = {
        "name": f"{MARK}_tool_{number}",
        "description": f"Finds {MARK}'s weather, by city.",
        "parameters": {"type": "object", "required": ["city"], "properties": properties},
    }
    return {"type": "function", "function": function}


def _messages(words: Sequence[str], padding: str) -> Iterator[Message]:
    numbers = itertools.count()
    unanswered: list[dict[str, Any]] = []

    def text() -> str:
        return f'{padding}{MARK} {next(numbers)} says "é" <b>,\nthen: bye{padding}'

    def call() -> dict[str, Any]:
        number = next(numbers)
        arguments = {"city": f'{MARK} "é", <{number}>', "days": [1, 2], "exact": True}
        function = {"name": f"{MARK}_call_{number}", "arguments": arguments}
        # Mistral's templates take only ids of nine letters and digits.
        return {"id": f"{MARK}{number:06}", "function": function}

    for word in words:
        if word in ("s", "u"):
            yield {"role": "system" if word == "s" else "user", "content": text()}
        elif word == "r":
            answered = unanswered.pop(0) if unanswered else call()
            yield {
                "role": "tool",
                "content": text(),
                "tool_call_id": answered["id"],
                "tool_name": answered["function"]["name"],
            }
        else:
            unanswered = [call() for _ in range(word.count("c"))]
            yield {
                "role": "assistant",
                "thinking": text() if "t" in word else "",
                "content": text() if "a" in word else "",
                "tool_calls": list(unanswered),
            }


def request(script: str, tools: int = 0, think: bool | None = None, padding: str = "") -> Request:
    """`tools` is how many to offer, and `padding` goes around every text."""
    messages = list(_messages(script.split(), padding))
    return Request(messages, [_tool(number) for number in range(tools)], think)


def _for_transformers(message: Message) -> Message:
    converted = {"role": message["role"], "content": message["content"]}
    if thinking := message.get("thinking"):
        # Templates differ in which of these they read.
        converted |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thinking)
    if calls := message.get("tool_calls"):
        converted["tool_calls"] = [{"type": "function", **call} for call in calls]
    if message["role"] == "tool":
        converted |= {"tool_call_id": message["tool_call_id"], "name": message["tool_name"]}
    return converted


@dataclass(frozen=True)
class OwnTemplate:
    """A model's chat templates, used as transformers' apply_chat_template uses them."""

    default: ChatTemplate
    tool_use: ChatTemplate | None
    """It replaces the default where tools are offered."""
    added_bos: str
    """The text of the token that the runtime adds by itself, and so prompts leave out."""
    _rendered: dict[str, str | None] = field(default_factory=dict)

    def render(self, asked: Request) -> str:
        template = self.tool_use if asked.tools and self.tool_use else self.default
        variables: dict[str, object] = {"tools": asked.tools or None}
        if asked.think is not None:
            variables |= {"enable_thinking": asked.think, "thinking": asked.think}
        messages = [_for_transformers(message) for message in asked.messages]
        prompt = template.render(messages, not asked.continues, variables)
        return prompt.removeprefix(self.added_bos)

    def prompt(self, asked: Request) -> str | None:
        """None where the template raises an error, as some do at a system prompt."""
        key = repr(asked)
        if key not in self._rendered:
            try:
                self._rendered[key] = self.render(asked)
            except GGToolsError:
                self._rendered[key] = None
        return self._rendered[key]
