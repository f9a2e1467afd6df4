"""Writes a frame as a Go template, for the values that Ollama's template/template.go gives it.

Each line is a statement that prints no space around itself, and the model's text is in string
literals, so none of it can be taken for Go's or the Modelfile's syntax.
"""

import datetime
import itertools
import os.path
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ggtools.formats.ollama.frame import Frame
from ggtools.formats.ollama.layout import Form, Json, Place, Text

_Lines: TypeAlias = list[str]
_Cases: TypeAlias = Mapping[tuple[Any, ...], str]

_VALUES = {
    "system": "$.System",
    "tool": ".",
    "function": ".Function",
    "user": "$m.Content",
    "thinking": "$m.Thinking",
    "reply": "$m.Content",
    "preface": "$m.Content",
    "call_id": ".ID",
    "name": ".Function.Name",
    "arguments": ".Function.Arguments",
    "result_id": "$m.ToolCallID",
    "result_name": "$m.ToolName",
    "result": "$m.Content",
}
_CONDITIONS = ("$recent", "$.Tools", "$.Think", "$.System")  # Context's flags, in its order.
_ESCAPES = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
_DATE_FIELDS = {
    "%Y": "slice currentDate 0 4",
    "%m": "slice currentDate 5 7",
    "%d": "slice currentDate 8",
    "%b": "slice $month 0 3",
    "%B": "$month",
}

_STRIP_LEFT = """
{{- range len $text }}{{ if eq (slice $text 0 1) CHARACTERS }}{{ $text = slice $text 1 }}
{{- else }}{{ break }}{{ end }}{{ end }}"""
# Go's templates cannot subtract, so a length less one is the length of all but the first byte.
_STRIP_RIGHT = """
{{- range len $text }}{{ $last := len (slice $text 1) }}
{{- if eq (slice $text $last) CHARACTERS }}{{ $text = slice $text 0 $last }}
{{- else }}{{ break }}{{ end }}{{ end }}"""

# Go's JSON has no spaces and escapes HTML, unlike Python's, so it is rewritten byte by byte.
_JSON = r"""{{- define NAME }}{{ $rest := json . }}{{ $quoted := false }}{{ $line := NEWLINE }}
{{- range len $rest }}{{ if not $rest }}{{ break }}{{ end }}{{ $c := slice $rest 0 1 }}
{{- if eq $c "\\" }}{{ $c = slice $rest 0 2 }}
{{- if eq $c "\\u" }}{{ $c = slice $rest 0 6 }}{{ end }}
{{- $rest = slice $rest (len $c) }}
{{- if eq $c "\\u003c" }}<{{ else if eq $c "\\u003e" }}>{{ else if eq $c "\\u0026" }}&
{{- else if eq $c "\\u2028" }}{{ "\u2028" }}{{ else if eq $c "\\u2029" }}{{ "\u2029" }}
{{- else }}{{ $c }}{{ end }}{{ continue }}{{ end }}
{{- $rest = slice $rest 1 }}
{{- if eq $c "\"" }}{{ $quoted = not $quoted }}{{ $c }}{{ else if $quoted }}{{ $c }}
{{- else if eq $c "," }}{{ COMMA }}{{ $line }}{{ else if eq $c ":" }}{{ COLON }}BRACKETS
{{- else }}{{ $c }}{{ end }}{{ end }}{{ end }}"""
_INDENTING_BRACKETS = r"""
{{- else if eq $c "{" "[" }}{{ $c }}
{{- if eq (slice $rest 0 1) "}" "]" }}{{ slice $rest 0 1 }}{{ $rest = slice $rest 1 }}
{{- else }}{{ $line = print $line STEP }}{{ $line }}{{ end }}
{{- else if eq $c "}" "]" }}{{ $line = slice $line 0 (len (slice $line (len STEP))) }}
{{- $line }}{{ $c }}"""


def _string(text: str) -> str:
    def escaped(character: str) -> str:
        if character.isprintable():
            return character
        return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="replace"))

    return '"' + "".join(_ESCAPES.get(each) or escaped(each) for each in text) + '"'


def _strings(texts: Iterable[str]) -> str:
    return " ".join(map(_string, texts))


def _do(*actions: str) -> _Lines:
    return ["{{- " + " }}{{ ".join(actions) + " }}"] if actions else []


def _branches(*branches: tuple[str, _Lines]) -> _Lines:
    """Such as `if`, `else if` and `else`, or one `range`, each with its body."""
    while branches and not branches[-1][1]:
        branches = branches[:-1]
    lines = []
    for action, body in branches:
        lines += _do(action) + [f"  {line}" for line in body]
    return lines + _do("end") if lines else []


def _definition(name: str, form: Form) -> str:
    if isinstance(form, Text):
        ends = ((_STRIP_LEFT, form.left), (_STRIP_RIGHT, form.right))
        body = "".join(code.replace("CHARACTERS", _strings(cut)) for code, cut in ends if cut)
        return _do(f"define {_string(name)}", "$text := .")[0] + body + "{{ $text }}{{ end }}"
    fields = {
        "NAME": name,
        "NEWLINE": "\n" if form.indent else "",
        "STEP": " " * (form.indent or 0),
        "COMMA": form.comma,
        "COLON": form.colon,
    }
    source = _JSON.replace("BRACKETS", _INDENTING_BRACKETS if form.indent else "")
    return re.sub("|".join(fields), lambda match: _string(fields[match[0]]), source)


def can_follow_date(date_format: str) -> bool:
    """Whether Ollama can print it, and it says enough to be told from a prompt's other text."""
    fields = set(re.findall("%.", date_format))
    return {"%Y", "%d"} < fields <= _DATE_FIELDS.keys()


class _Writer:
    def __init__(self, frame: Frame, date_formats: Sequence[str]) -> None:
        self.frame = frame
        self.layout = frame.layout
        self.dates = self._dates(date_formats)
        forms = dict.fromkeys(form for form in self.layout.forms.values() if form != Text())
        self.helpers: dict[Form, str] = {
            form: f"json{index}" if isinstance(form, Json) else f"strip{index}"
            for index, form in enumerate(forms)
        }
        self.closings = {kind: self._closing(kind) for kind in ("start", *self.layout.forms)}

    @staticmethod
    def _dates(date_formats: Sequence[str]) -> dict[str, list[str]]:
        """The actions that print each date that a prompt may hold, by its text today."""
        today = datetime.date.today()
        dates = {}
        for date_format in date_formats:
            parts = filter(None, re.split("(%.)", date_format))
            dates[today.strftime(date_format)] = [_DATE_FIELDS.get(p) or _string(p) for p in parts]
        if today.isoformat() in dates:  # Mistral's templates work out yesterday's from it.
            dates[(today - datetime.timedelta(days=1)).isoformat()] = ["yesterdayDate"]
        return dates

    def _closing(self, kind: str) -> str:
        """What follows this kind of value in every context. A reply may be left open."""
        texts = [text for context, text in self.frame.texts.items() if context.after == kind]
        return "" if kind == "reply" else os.path.commonprefix(texts)  # noqa: RUF071

    def _actions(self, text: str) -> list[str]:
        pattern = "(" + "|".join(map(re.escape, self.dates)) + ")"
        parts = re.split(pattern, text) if self.dates else [text]
        actions = (self.dates.get(part, [_string(part)]) for part in parts if part)
        return list(itertools.chain.from_iterable(actions))

    def _by_flags(self, cases: _Cases, conditions: Sequence[str]) -> _Lines:
        """Prints the text for the flags that hold, testing only those that matter."""
        if not conditions:
            return _do(*self._actions(cases[()]))
        merged = {flags[1:]: text for flags, text in cases.items()}
        if all(merged[flags[1:]] == text for flags, text in cases.items()):
            return self._by_flags(merged, conditions[1:])

        def where(holds: bool) -> _Lines:
            chosen = {flags[1:]: text for flags, text in cases.items() if flags[0] == holds}
            return self._by_flags(chosen, conditions[1:])

        return _branches((f"if {conditions[0]}", where(True)), ("else", where(False)))

    def _text_before(self, kind: str) -> _Lines:
        cases: dict[str, dict[tuple[Any, ...], str]] = {}
        for (before, after, *flags), text in self.frame.texts.items():
            if before == kind:
                rest = text.removeprefix(self.closings[after])
                cases.setdefault(after, {})[tuple(flags)] = rest
        groups: dict[tuple[str, ...], list[str]] = {}
        for after, by_flags in cases.items():
            groups.setdefault(tuple(self._by_flags(by_flags, _CONDITIONS)), []).append(after)
        if not groups:
            return []
        # An order of messages that no sample had is treated as if a user had just spoken.
        *others, usual = sorted(groups, key=lambda body: "user" in groups[body])
        branches = [
            (f"{'else if' if index else 'if'} eq $after {_strings(groups[body])}", list(body))
            for index, body in enumerate(others)
        ]
        return _branches(*branches, ("else", list(usual))) if branches else list(usual)

    def _value(self, kind: str) -> _Lines:
        if kind not in self.layout.forms:
            return []
        helper = self.helpers.get(self.layout.forms[kind])
        printed = f"template {_string(helper)} {_VALUES[kind]}" if helper else _VALUES[kind]
        closing = self._actions(self.closings[kind])
        return self._text_before(kind) + _do(printed, *closing, f"$after = {_string(kind)}")

    def _values(self, kinds: Iterable[str]) -> _Lines:
        return [line for kind in kinds for line in self._value(kind)]

    def _placed(self, *places: Place) -> _Lines:
        lines = []
        for kind, place in self.layout.places.items():
            action = "if $.System" if kind == "system" else "range $.Tools"
            if place == "last message":
                action = "if and $.System (eq (len (slice $.Messages $i)) 1)"
            if place in places:
                lines += _branches((action, self._value(kind)))
        return lines

    def _user(self) -> _Lines:
        placed = self._placed("last user message", "last message")
        begun = _do("$begun = true") if self.frame.starts_at_user else []
        return begun + _branches(("if eq $i $turn", placed)) + self._value("user")

    def _assistant(self) -> _Lines:
        shown = "$m.Thinking" if self.layout.keeps_thinking else "and $m.Thinking $recent"
        thinking = _branches((f"if {shown}", self._value("thinking")))
        if not self.layout.call:
            return thinking + self._value("reply")
        preface = _branches(("if $m.Content", self._value("preface")))
        calls = _branches(("range $m.ToolCalls", self._values(self.layout.call)))
        return thinking + _branches(
            ("if $m.ToolCalls", preface + calls), ("else", self._value("reply"))
        )

    def _message(self) -> _Lines:
        branches = [('if eq .Role "user"', self._user())]
        if self.frame.starts_at_user:
            branches.append(("else if not $begun", []))
        branches.append(('else if eq .Role "assistant"', self._assistant()))
        if self.layout.result:
            branches.append(('else if eq .Role "tool"', self._values(self.layout.result)))
        return _do("$recent = ge $i $turn") + _branches(*branches)

    def _tags(self) -> _Lines:
        """Never run. Ollama reads from its syntax the tags to look for in the model's output.

        See thinking/template.go and tools/template.go.
        """
        lines = []
        if tag := self.frame.call_tag:
            lines.append("{{- range .Messages }}{{ if .ToolCalls }}" + tag + " {{ end }}{{ end }}")
        if tags := self.frame.thinking_tags:
            lines.append("{{- range .Messages }}" + "{{ .Thinking }}".join(tags) + "{{ end }}")
        return _branches(("if false", lines))

    def _variables(self) -> _Lines:
        lines = _do('$after := "start"', "$recent := false", "$turn := -1")
        last_user = ('if eq .Role "user"', "$turn = $i", "end")
        lines += _do("range $i, $m := .Messages", *last_user, "end")
        if self.frame.starts_at_user:
            lines += _do("$begun := lt $turn 0")
        if any("$month" in action for actions in self.dates.values() for action in actions):
            lines += _do('$month := ""', "$number := slice currentDate 5 7")
            for number in range(1, 13):
                name = _string(datetime.date(2000, number, 1).strftime("%B"))
                lines += _do(f'if eq $number "{number:02}"', f"$month = {name}", "end")
        return lines

    def lines(self) -> _Lines:
        return [
            *(_definition(name, form) for form, name in self.helpers.items()),
            *self._tags(),
            *self._variables(),
            *_do(*self._actions(self.closings["start"])),
            *self._placed("start"),
            *_branches(("range $i, $m := .Messages", self._message())),
            *_branches(('if ne $after "reply"', self._text_before("end"))),
        ]


def go_template(frame: Frame, date_formats: Sequence[str]) -> str:
    """Today's date, in any of the formats, becomes the date of each request."""
    return "\n".join(_Writer(frame, date_formats).lines())


def failing_template(message: str) -> str:
    """Go has no way to raise an error, but it names a template that is not defined."""
    return _do(f"template {_string(message)} .Messages")[0]
