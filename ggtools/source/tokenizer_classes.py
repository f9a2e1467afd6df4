"""What a model's type decides about its tokenizer's class."""

from typing import NamedTuple


class TokenizerClasses(NamedTuple):
    """After models/auto/tokenization_auto.py in transformers. Names have no "Fast"."""

    default: str = ""
    """The class where tokenizer_config.json names none."""
    actual: str = ""
    """The class that the models were trained with, where their files name another by mistake."""
    heeded: tuple[str, ...] = ()
    """Classes whose own rules replace those of tokenizer.json."""
    imposed: str = ""
    """A class that transformers 5 uses whatever the files say. It earns a note, no more."""
    fix_mistral_regex: bool = False
    """Whether transformers offers its option of that name."""
