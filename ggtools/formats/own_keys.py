"""The metadata keys that only ggtools writes. docs/formats.md defines them."""

SOURCE_KEY = "ggtools.source"
"""JSON: what GGUF's own keys cannot hold, for `export`."""
SOURCE_KEY_VERSION = 1

VISION_KEY = "ggtools.vision"
"""JSON: the same for a projector. docs/vision.md gives its fields."""

ROUNDING_KEY = "ggtools.rounding"
WITH_FEEDBACK = "feedback"
"""Its one value: the file's weights are not the nearest levels, on purpose."""
