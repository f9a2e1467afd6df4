"""Pointers from the commands and options of llama.cpp's tools to ours."""

import re

_QUANTIZE = "`ggtools convert SOURCE OUTPUT --quant q4_k_m`, from a model's folder or a GGUF file"
_EDIT = "`ggtools edit FILE OUTPUT --set KEY=VALUE`"
_COMPARE = "`ggtools verify SOURCE FILE --text TEXT`, for perplexity and KL divergence"
_GENERATE = "`ggtools generate MODEL PROMPT`"
_COMMANDS = {
    "quantize": _QUANTIZE,
    "quantise": _QUANTIZE,
    "quant": _QUANTIZE,
    "convert-hf-to-gguf": "`ggtools convert SOURCE OUTPUT`",
    "convert-lora-to-gguf": "`ggtools convert ADAPTER OUTPUT --adapter`",
    "export-lora": "`ggtools convert BASE OUTPUT --lora ADAPTER`",
    "imatrix": "`ggtools calibrate SOURCE OUTPUT`; `convert` also calibrates by itself",
    "perplexity": _COMPARE,
    "split": "`ggtools split FILE OUTPUT --max-size 2GB`, or `ggtools merge PART OUTPUT`",
    "dump": "`ggtools dump MODEL`",
    "info": "`ggtools dump MODEL`",
    "inspect": "`ggtools dump MODEL`",
    "set-metadata": _EDIT,
    "new-metadata": _EDIT,
    "fit-params": "`ggtools size MODEL --fit 8GB`",
    "cli": _GENERATE,
    "completion": _GENERATE,
    "run": _GENERATE,
}
_OUTPUT = "name the output after the source, with no option"
_TEXT = "use --text FILE"
_CACHE = "use --cache TYPE, for keys and values alike"
_TEMPLATE = "use --chat-template FILE"
_OPTIONS = {
    "convert": {
        "--outtype": "use --quant TYPE, such as --quant f16 or --quant q4_k_m",
        "--outfile": _OUTPUT,
        "-o": _OUTPUT,
        "--remote": "name the hub's model as SOURCE, and add --stream",
        "--model-name": "use --set general.name=NAME",
        "--metadata": "use --set KEY=VALUE for each key",
        "--override-kv": "use --set KEY=VALUE, or KEY:TYPE=VALUE",
        "--split-max-size": "use --split-size SIZE",
        "--split-max-tensors": "use --split-size SIZE",
        "--keep-split": "use --split-size SIZE",
        "--no-nextn": "use --no-mtp",
        "--base-model-id": "use --base MODEL",
        "--allow-requantize": "use --requantize",
        "--output-tensor-type": "use --tensor-type '^output.weight=TYPE'",
        "--leave-output-tensor": "use --tensor-type '^output.weight=f16'",
        "--token-embedding-type": "use --tensor-type token_embd.weight=TYPE",
        "--tensor-type-file": "use --recipe FILE, as --save-recipe writes it",
        "--pure": "use --tensor-type '*=TYPE'",
        "--use-temp-file": "leave it out: memory does not grow with the model",
    },
    "calibrate": {
        "-f": _TEXT,
        "--file": _TEXT,
        "-o": _OUTPUT,
        "--output-file": _OUTPUT,
        "--chunks": "use --tokens N",
    },
    "verify": {
        "-f": _TEXT,
        "--file": _TEXT,
        "--chunks": "use --tokens N",
        "--kl-divergence": "leave it out: KL divergence is always measured",
        "--kl-divergence-base": "name the source itself, before the file",
    },
    "split": {
        "--split": "leave it out",
        "--split-max-size": "use --max-size SIZE",
        "--split-max-tensors": "use --max-size SIZE",
        "--merge": "use `ggtools merge PART OUTPUT`",
    },
    "edit": {
        "--general-name": "use --set general.name=NAME",
        "--general-description": "use --set general.description=TEXT",
        "--pre-tokenizer": "use --set tokenizer.ggml.pre=NAME",
        "--special-token": "use --set, as in --set 'tokenizer.ggml.eos_token_id=<|im_end|>'",
        "--special-token-by-id": "use --set, as in --set tokenizer.ggml.eos_token_id=2",
        "--remove-metadata": "use --remove KEY",
        "--chat-template-file": _TEMPLATE,
        "--chat-template-config": _TEMPLATE,
    },
    "size": {
        "-c": "use --context N, or for the cache's type --cache TYPE",  # Also -ctk and -ctv.
        "--ctx-size": "use --context N",
        "--cache-type-k": _CACHE,
        "--cache-type-v": _CACHE,
    },
    "generate": {
        "-p": "put the prompt after the model, with no option",
        "--prompt": "put the prompt after the model, with no option",
        "-n": "use --max-tokens N",
        "--n-predict": "use --max-tokens N",
        "--temp": "use --temperature T",
        "--jinja": "use --chat",
    },
}
_MODEL = "name the model first, with no option"
_ANYWHERE = {"-m": _MODEL, "--model": _MODEL, "--hf-repo": _MODEL}


def for_command(name: str) -> str | None:
    """`name` may be that of a program or a script, such as llama-quantize or gguf_dump.py."""
    bare = re.sub(r"^(llama-)?(gguf-)?|\.py$", "", name.lower().replace("_", "-"))
    return f"there is no command {name}; use {_COMMANDS[bare]}" if bare in _COMMANDS else None


def for_option(command: str, option: str) -> str | None:
    advice = (_ANYWHERE | _OPTIONS.get(command, {})).get(option)
    return advice and f"`ggtools {command}` has no {option}; {advice}"
