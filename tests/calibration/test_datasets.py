"""`--text` as a dataset of chats or of texts."""

import hashlib
import json

import pytest

import ggtools
from tests.support import oracles
from tests.support.files import assert_refused, cli, read_gguf
from tests.support.places import MINI, ROOT

LINES = [line for line in (ROOT / "LICENSE").read_text("utf-8").splitlines() if line]
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in zip(LINES[::2], LINES[1::2], strict=False)
]
SPEAKERS = {"user": "human", "assistant": "gpt"}
FORMS = {
    "messages": lambda chat: {"messages": chat},
    "sharegpt": lambda chat: {
        "conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in chat]
    },
    "parts": lambda chat: {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    },
}


def results(out, text):
    ggtools.convert(MINI, out, "q4_k", text=text, force=True)
    tensors = [data.tobytes() for data, _ in read_gguf(out)[1].values()]
    return hashlib.sha256(b"".join(tensors)).hexdigest(), ggtools.verify(MINI, out, text=text).kl


def dataset(path, records):
    lines = [json.dumps(record) for record in records]
    path.write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    return path


@pytest.mark.parametrize("form", FORMS)
def test_chats_count_as_what_transformers_renders(out, tmp_path, form):
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(MINI)
    rendered = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in CHATS]
    (plain := tmp_path / "chats.txt").write_bytes("".join(rendered).encode())
    chats = dataset(tmp_path / "chats.JSONL", map(FORMS[form], CHATS))
    assert results(out, chats) == results(out, plain)


def test_texts_count_as_paragraphs(out, tmp_path):
    (plain := tmp_path / "texts.txt").write_text("\n\n".join([*LINES, ""]), "utf-8")
    texts = dataset(tmp_path / "texts.jsonl", [{"text": line, "id": 1} for line in LINES])
    assert results(out, texts)[0] == results(out, plain)[0]
    assert results(out, texts) != results(out, texts.rename(texts.with_name("raw.txt")))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "Hi"}', "`messages`, `conversations` or `text`"),
        ('[{"text": "Hi"}]', "name it .txt"),
        ('{"text": Hi}', "not valid JSON"),
        ('{"messages": ["Hi"]}', "`role` and `content`"),
    ],
)
def test_another_kind_of_line_is_refused(out, tmp_path, line, words):
    (text := tmp_path / "data.jsonl").write_text('{"text": "Hi"}\n' + line)
    result = cli("convert", MINI, out, "--quant", "q4_k", "--text", text)
    assert_refused(result, words)
    assert "line 2" in result.err
    assert not out.exists()


def test_a_role_that_the_template_would_drop_is_refused(sample, out, tmp_path):
    template = (
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    )
    (sample / "chat_template.jinja").write_text(template)
    ggtools.convert(sample, out)

    def verified(role):
        chat = [{"role": role, "content": LINES[0]}, {"role": "assistant", "content": LINES[1]}]
        return cli(
            "verify", sample, out, "--text", dataset(tmp_path / "a.jsonl", [{"messages": chat}])
        )

    assert verified(" User ").out == verified("user").out
    assert_refused(verified("user."), "leaves out the role 'user.'")
