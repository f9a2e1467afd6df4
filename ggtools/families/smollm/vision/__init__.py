"""The image encoder of SmolVLM and Idefics3."""
