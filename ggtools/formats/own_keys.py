"""The metadata keys that only ggtools writes. docs/formats.md defines them."""

ROUNDING_KEY = "ggtools.rounding"
WITH_FEEDBACK = "feedback"
"""Its one value: the file's weights are not the nearest levels, on purpose."""
