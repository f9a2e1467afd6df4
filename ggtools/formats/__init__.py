"""The containers: GGUF, safetensors, model folders and importance matrices."""
