"""A NumPy forward pass. A model is a tree of parts, which can be run, or compared part by part."""
