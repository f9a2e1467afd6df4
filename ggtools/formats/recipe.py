"""Recipes: the type of each tensor, as JSON that people can read and edit."""

import json
from collections.abc import Mapping

from ggtools.errors import GGToolsError
from ggtools.files import File

FORMAT = "ggtools-recipe"
VERSION = 1


def to_text(types: Mapping[str, str]) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, "types": dict(types)}, indent=2) + "\n"


def read(file: File) -> dict[str, str]:
    recipe = file.json()
    types = recipe.get("types")
    if recipe.get("format") != FORMAT:
        raise GGToolsError(f'{file} is not a recipe: its "format" must be "{FORMAT}"')
    if (version := recipe.get("version")) != VERSION:
        shown = json.dumps(version)
        raise GGToolsError(f"{file} has recipe version {shown}; this ggtools reads {VERSION}")
    if not isinstance(types, dict) or not all(isinstance(name, str) for name in types.values()):
        raise GGToolsError(f'{file}: "types" must map tensor names to type names')
    return types
