"""Whether a chat starts, is marked up and ends as it should, after llama.cpp's common/chat.cpp."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ggtools.chat import ChatTemplate, turns
from ggtools.checks.alone.report import Examination
from ggtools.errors import GGToolsError, listing
from ggtools.formats.header import Header
from ggtools.formats.tokens import (
    PREFIX,
    STOP_SPELLINGS,
    TEMPLATE,
    TokenType,
    template_key,
)
from ggtools.tokenizer.runtime import RuntimeTokenizer

_ASKED = "Tell me a story, twice."
_REPLY = "\ue000"  # These are of private use, so no template holds them.
_ASKED_AGAIN = "\ue001"
_BAR = "[|\uff5c]"
_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,20}\]")
_ALWAYS_A_TOKEN = re.compile(rf"<{_BAR}.+>|<.+{_BAR}>|<start_of_turn>")
_SPEAKER = re.compile(r"<\|(system|user|human|prompt|prompter|assistant|answer|bot|model)\|>")
"""Zephyr's, TinyLlama's and OLMo's markers, which those models were taught as plain text."""
_OWN_SCHEMA = "[source_lang_code]"
"""TranslateGemma's template takes no plain chat, and llama.cpp knows it by this."""
_VARIABLES: tuple[dict[str, object], ...] = ({}, {"tools": [], "functions": "", "datetime": ""})
"""llama.cpp's Jinja takes what is undefined as empty, where ours may fail."""
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Chat:
    """What a template writes around the messages."""

    prompt: str
    """For the user's first message."""
    before_reply: str | None
    """All up to the text of the first reply."""
    after_reply: str | None
    """From there to the user's next message."""
    after_last_reply: str | None


def _render(template: ChatTemplate, *contents: str, prompt_reply: bool = True) -> str:
    """llama.cpp gives a message as a list of parts to a template that takes nothing else."""
    messages = turns(*contents)
    typed = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    forms: list[Sequence[Mapping[str, object]]] = [messages, typed]
    errors = []
    for form, variables in itertools.product(forms, _VARIABLES):
        try:
            text = template.render(form, prompt_reply, variables)
        except GGToolsError as error:
            errors.append(error)
            continue
        if contents[-1] in text:
            return text
    raise errors[0] if errors else GGToolsError("the chat template leaves the messages out")


def _after_reply(template: ChatTemplate, *contents: str) -> tuple[str | None, str | None]:
    """What comes before the reply, and what follows it. A template may take one turn only."""
    try:
        text = _render(template, *contents, prompt_reply=False)
    except GGToolsError:
        return None, None
    before, reply, after = text.partition(_REPLY)
    return (before, after.partition(_ASKED_AGAIN)[0]) if reply else (None, None)


def read_chat(template: ChatTemplate) -> Chat:
    prompt = _render(template, _ASKED)
    before, last = _after_reply(template, _ASKED, _REPLY)
    _, between = _after_reply(template, _ASKED, _REPLY, _ASKED_AGAIN)
    return Chat(prompt, before, between, last)


def _name(tokenizer: RuntimeTokenizer, index: int) -> str:
    return f"{tokenizer.ids.text_at(index)!r} ({index})"


def _special_ids(tokenizer: RuntimeTokenizer, text: str | None) -> list[int]:
    """Those that are cut out of a text, in its order."""
    text = text or ""
    present = [token for token in tokenizer.cut_out if token in text and token.strip()]
    present.sort(key=lambda token: (text.index(token), -len(token)))
    return [tokenizer.cut_out[token] for token in present]


def _is_merged(tokenizer: RuntimeTokenizer, marker: str) -> bool:
    try:
        return tokenizer.ids[marker] in tokenizer.encode(marker)
    except GGToolsError:  # A splitting rule that we do not run.
        return False


def _check_markers(tokenizer: RuntimeTokenizer, chat: Chat, exam: Examination) -> None:
    text = "".join(filter(None, vars(chat).values()))
    for token in sorted(filter(_MARKER.search, tokenizer.cut_out), key=len, reverse=True):
        text = text.replace(token, " ")
    markers = list(dict.fromkeys(_MARKER.findall(text)))
    if split := [m for m in markers if m in tokenizer.ids and not _is_merged(tokenizer, m)]:
        exam.fault(
            f"llama.cpp breaks the chat template's {listing(split, 3)} into pieces, as "
            f"{PREFIX}token_type marks them as ordinary text",
            exam.mend.repair(),
        )
    absent = [
        marker
        for marker in markers
        if marker not in tokenizer.ids and not _SPEAKER.fullmatch(marker)
        if marker in STOP_SPELLINGS or _ALWAYS_A_TOKEN.fullmatch(marker)
    ]
    if absent:
        exam.fault(
            f"the vocabulary has no token for the chat template's {listing(absent, 3)}, so the "
            "template seems to be another model's",
            exam.mend.repair(),
        )


def _free_stop_key(tokenizer: RuntimeTokenizer) -> str:
    role = next((each for each in ("eot", "eom") if each not in tokenizer.special.stated), "eos")
    return f"{PREFIX}{role}_token_id"


def _check_stop(tokenizer: RuntimeTokenizer, chat: Chat, exam: Examination) -> None:
    """Some templates, as gpt-oss's, end only the last reply with a stop."""
    between = _special_ids(tokenizer, chat.after_reply)
    last = _special_ids(tokenizer, chat.after_last_reply)
    ends = between + (last if chat.after_reply is None else last[:1])
    if tokenizer.stops.intersection(ends):
        return
    if not ends:
        exam.notes.append("the chat template ends a reply with no token, so it may not stop")
        return
    exam.fault(
        f"the chat template ends a reply with {_name(tokenizer, ends[0])}, at which llama.cpp "
        "does not stop",
        exam.mend.set(_free_stop_key(tokenizer), ends[0]),
    )


def _check_bos(tokenizer: RuntimeTokenizer, bos: str, chat: Chat, exam: Examination) -> None:
    """Where llama.cpp adds a BOS, it drops one from the very start of the template's text."""
    if bos not in tokenizer.cut_out:
        return
    opening = re.match(rf"(\s*{re.escape(bos)})*", chat.prompt)
    written = opening[0].count(bos) if opening else 0
    twice = f"a chat starts with the BOS token {bos!r} twice"
    if written > 1:
        exam.fault(f"{twice}, as the template writes it twice", exam.mend.repair())
    elif written and tokenizer.before and not chat.prompt.startswith(bos):
        exam.fault(
            f"{twice}: llama.cpp adds one, and keeps the template's as a space comes before it",
            exam.mend.set(PREFIX + "add_bos_token", "false"),
        )


def _is_ordinary(tokenizer: RuntimeTokenizer, index: int) -> bool:
    text = tokenizer.ids.text_at(index)
    is_special = text in tokenizer.cut_out or _MARKER.fullmatch(text)
    return tokenizer.types[index] == TokenType.NORMAL and not is_special


def check_ends(tokenizer: RuntimeTokenizer, exam: Examination) -> None:
    """Where a key is missing or out of range, llama.cpp falls back on an id of its own."""
    uses = {"eos": "stops at"}
    if tokenizer.before:
        uses["bos"] = "starts every text with"
    for role, use in uses.items():
        index = tokenizer.special.roles.get(role)
        if index is not None and _is_ordinary(tokenizer, index):
            state = "wrong" if role in tokenizer.special.stated else "missing or out of range"
            exam.fault(
                f"llama.cpp {use} the ordinary token {_name(tokenizer, index)}, as "
                f"{PREFIX}{role}_token_id is {state}",
                exam.mend.repair(),
            )


def check_open_prompts(tokenizer: RuntimeTokenizer, exam: Examination) -> None:
    """For a model that is known to write text."""
    if tokenizer.after:
        exam.fault(
            f"llama.cpp ends every prompt with {_name(tokenizer, tokenizer.after[0])}, so the "
            "model starts another text in place of continuing it",
            exam.mend.set(PREFIX + "add_eos_token", "false"),
        )


def _template_text(header: Header) -> str | None:
    """common_chat_templates_init. None if the file names no template."""
    text = header.text(TEMPLATE, "")
    if text in ("", "chatml"):
        return header.text(template_key("tool_use"), "") or (_CHATML if text else None)
    return text


def _with_ends(text: str, tokenizer: RuntimeTokenizer) -> ChatTemplate:
    bos, eos = (tokenizer.ids.text_at(i) if i >= 0 else "" for i in (tokenizer.bos, tokenizer.eos))
    return ChatTemplate(text, bos, eos)


def _check_other_templates(header: Header, exam: Examination) -> None:
    for key in header.checkpoint.metadata:
        if key.startswith(f"{TEMPLATE}."):
            try:
                ChatTemplate(header.text(key)).check()
            except GGToolsError as error:
                exam.fault(f"in {key}, {error}", exam.mend.repair())


def check_chat(
    header: Header, tokenizer: RuntimeTokenizer | None, exam: Examination
) -> Chat | None:
    """Without a `tokenizer`, only that the template renders."""
    if not isinstance(header.checkpoint.metadata.get(TEMPLATE, ""), str):
        exam.fault(f"{TEMPLATE} is not text", exam.mend.repair())
        return None
    if (text := _template_text(header)) is None:
        exam.notes.append("there is no chat template, as is usual for a base model")
        return None
    faults = len(exam.faults)
    _check_other_templates(header, exam)
    template = _with_ends(text, tokenizer) if tokenizer else ChatTemplate(text)
    try:
        template.check()
        chat = None if _OWN_SCHEMA in text else read_chat(template)
    except GGToolsError as error:
        exam.fault(str(error), exam.mend.repair())
        return None
    if chat is None:
        exam.unchecked.append("the chat template's tokens, as it takes no plain chat")
    elif tokenizer:
        _check_markers(tokenizer, chat, exam)
        _check_stop(tokenizer, chat, exam)
        _check_bos(tokenizer, template.bos, chat, exam)
    if len(exam.faults) == faults:
        exam.passed.append("the chat template")
    return chat
