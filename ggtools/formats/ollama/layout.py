"""Which values of a request a chat template prints, in what order and in what form."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from ggtools.formats.ollama.samples import Message, OwnTemplate, Request, request

PADDING = "\n\n\n \n\n\n"
SPACES = " \t\n\r"


@dataclass(frozen=True)
class Text:
    """The characters that are stripped from each end."""

    left: str = ""
    right: str = ""


@dataclass(frozen=True)
class Json:
    comma: str
    colon: str
    indent: int | None = None


Form: TypeAlias = Text | Json
_TEXT_FORMS = tuple(Text(*ends) for ends in itertools.product(("", "\n", SPACES), repeat=2))
_JSON_FORMS = (Json(", ", ": "), Json(",", ":"), Json(",", ": ", 4), Json(",", ": ", 2))

Place: TypeAlias = Literal["start", "last user message", "last message"]


def written(value: Any, form: Form) -> str:
    if isinstance(form, Json):
        separators = (form.comma, form.colon)
        return json.dumps(value, ensure_ascii=False, indent=form.indent, separators=separators)
    return str(value).lstrip(form.left).rstrip(form.right)


class Slot(NamedTuple):
    kind: str
    value: Any
    recent: bool
    """Whether it is in the last user message or after it."""


def _call_values(call: Mapping[str, Any]) -> dict[str, Any]:
    return {"call_id": call["id"], **call["function"]}


def _result_values(result: Message) -> dict[str, Any]:
    return {
        "result_id": result["tool_call_id"],
        "result_name": result["tool_name"],
        "result": result["content"],
    }


@dataclass(frozen=True)
class Layout:
    forms: Mapping[str, Form]
    """For each kind of value that is printed. A `preface` is a reply's text before its calls."""
    places: Mapping[str, Place]
    """Of `system`, and of `tool` or its `function` alone, in their order."""
    call: tuple[str, ...]
    result: tuple[str, ...]
    keeps_thinking: bool
    """Whether replies before the last user message show their thinking too."""

    def _placed(self, asked: Request, places: set[Place]) -> Iterator[tuple[str, Any]]:
        values: dict[str, list[Any]] = {
            "system": [asked.system] if asked.system else [],
            "tool": asked.tools,
            "function": [tool["function"] for tool in asked.tools],
        }
        for kind, place in self.places.items():
            if place in places:
                yield from ((kind, value) for value in values[kind])

    def _of_assistant(self, message: Message, recent: bool) -> Iterator[tuple[str, Any]]:
        if message["thinking"] and "thinking" in self.forms and (recent or self.keeps_thinking):
            yield "thinking", message["thinking"]
        if not message["tool_calls"]:
            yield "reply", message["content"]
        elif message["content"] and "preface" in self.forms:
            yield "preface", message["content"]
        for call in message["tool_calls"]:
            yield from ((kind, _call_values(call)[kind]) for kind in self.call)

    def slots(self, asked: Request) -> list[Slot]:
        """The values that the prompt holds. go_template.py walks a request in the same way."""
        roles = [message["role"] for message in asked.messages]
        turn = max(index for index, role in enumerate(roles) if role == "user")
        slots = [Slot(*pair, False) for pair in self._placed(asked, {"start"})]
        for index, message in enumerate(asked.messages):
            pairs: list[tuple[str, Any]] = []
            if index == turn:
                pairs += self._placed(asked, _places_of_turn(is_last=index == len(roles) - 1))
            if message["role"] == "user":
                pairs.append(("user", message["content"]))
            elif message["role"] == "assistant":
                pairs += self._of_assistant(message, index >= turn)
            elif message["role"] == "tool":
                pairs += ((kind, _result_values(message)[kind]) for kind in self.result)
            slots += (Slot(*pair, index >= turn) for pair in pairs)
        return slots


def _places_of_turn(is_last: bool) -> set[Place]:
    return {"last user message", "last message"} if is_last else {"last user message"}


class _Found(NamedTuple):
    position: int
    form: Form


def _find(prompt: str, values: Mapping[str, Any], start: int = 0) -> dict[str, _Found]:
    """Those of the values that the prompt holds, in its order."""
    found = {}
    for kind, value in values.items():
        forms: list[Form] = [*_TEXT_FORMS] if isinstance(value, str) else []
        forms += _JSON_FORMS
        for form in forms:
            if (position := prompt.find(written(value, form), start)) >= 0:
                found[kind] = _Found(position, form)
                break
    return dict(sorted(found.items(), key=lambda item: item[1].position))


def _in_chat(template: OwnTemplate, tools: int, think: bool | None) -> dict[str, _Found]:
    script = "u ta u" if think else "u a u"
    if template.prompt(request(f"s {script}", tools, think)) is not None:
        script = f"s {script}"
    asked = request(script, tools, think, PADDING)
    *_, first, reply, last = asked.messages
    values = {"first": first["content"].strip(), "reply": reply["content"], "user": last["content"]}
    if asked.system:
        values["system"] = asked.system
    if think:
        values["thinking"] = reply["thinking"]
    if tools:
        values |= {"tool": asked.tools[0], "function": asked.tools[0]["function"]}
    found = _find(template.prompt(asked) or "", values)
    if "tool" in found:
        found.pop("function", None)
    return found


def _in_turn(template: OwnTemplate, tools: bool) -> dict[str, _Found]:
    """The thinking of a reply after the last user message."""
    asked = request("u tc r" if tools else "u ta", int(tools), True, PADDING)
    return _find(template.prompt(asked) or "", {"thinking": asked.messages[1]["thinking"]})


def _in_tool_use(template: OwnTemplate, think: bool | None) -> tuple[dict[str, _Found], ...]:
    """What is printed of a reply that calls a tool, of the call, and of its result."""
    asked = request("u ac r", 1, think, PADDING)
    prompt = template.prompt(asked) or ""
    _, reply, result = asked.messages
    of_reply = _find(prompt, {"preface": reply["content"]})
    of_call = _find(prompt, _call_values(reply["tool_calls"][0]))
    end = max((found.position + 1 for found in of_call.values()), default=0)
    return of_reply, of_call, _find(prompt, _result_values(result), end)


def _places(template: OwnTemplate, chat: Mapping[str, _Found]) -> dict[str, Place]:
    places: dict[str, Place] = {
        kind: "start" if found.position < chat["first"].position else "last user message"
        for kind, found in chat.items()
        if kind in ("system", "tool", "function")
    }
    if places.get("system") == "last user message":
        followed = request("s u a")
        if str(followed.system) not in (template.prompt(followed) or ""):
            places["system"] = "last message"
    return places


def read_layout(template: OwnTemplate, tools: bool, thinks: bool) -> Layout | None:
    """A guess from a few requests. None if a value that is needed is in no form that we know."""
    think = True if thinks else None
    chat = _in_chat(template, int(tools), think)
    turn = _in_turn(template, tools) if thinks else {}
    reply, call, result = _in_tool_use(template, think) if tools else ({}, {}, {})
    forms = {kind: found.form for kind, found in (turn | reply | call | result | chat).items()}
    needed = {"first", "user", "reply"}
    if tools:
        needed |= {"function" if "function" in forms else "tool", "name", "arguments", "result"}
    if not needed <= forms.keys():
        return None
    del forms["first"]
    return Layout(forms, _places(template, chat), tuple(call), tuple(result), "thinking" in chat)
