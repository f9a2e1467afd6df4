"""`generate`: sampling, stopping and chat templates."""

import json

import ggtools
from tests.support.files import (
    assert_refused,
    cli,
)


def test_generate_samples_repeatably_and_stops(sample):
    def ids(*options):
        return cli(
            "generate", sample, "Once upon a time", "--max-tokens", 8, "--json", *options
        ).json["ids"]

    assert (
        ids("--temperature", 2, "--seed", 1)
        == ids("--temperature", 2, "--seed", 1)
        != ids("--temperature", 2, "--seed", 2)
    )
    assert ids("--temperature", 1e-4) == (greedy := ids())
    assert (
        cli("generate", sample, "Once upon a time", "--max-tokens", 8).out
        == ggtools.generate(sample, "Once upon a time", max_tokens=8).text + "\n"
    )
    (sample / "generation_config.json").write_text(json.dumps({"eos_token_id": greedy[0]}))
    assert ids() == greedy[:1]
    for arguments, words in (
        (["512", "--ids"], "0 to 511"),
        (["a,b", "--ids"], "token ids"),
        ([""], "0 tokens"),
    ):
        assert_refused(cli("generate", sample, *arguments), words)


def test_chat_templates_run_in_a_sandbox(sample):
    (sample / "chat_template.jinja").write_text(
        "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    )
    assert_refused(cli("generate", sample, "hi", "--chat"), "unsafe")
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    for template, words in ((endless, "steps"), ("{{ 'a' * 9999999999 }}", "more than 10,000")):
        (sample / "chat_template.jinja").write_text(template)
        assert_refused(cli("generate", sample, "hi", "--chat"), words)


def test_an_empty_prompt_is_allowed_where_the_model_adds_a_bos(model):
    ggtools.edit(model, set={"tokenizer.ggml.add_bos_token": True}, in_place=True)
    assert ggtools.generate(model, "", max_tokens=1).prompt_ids == (0,)
