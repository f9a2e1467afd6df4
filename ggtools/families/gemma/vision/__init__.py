"""The image encoders of Gemma 3 and Gemma 4."""
