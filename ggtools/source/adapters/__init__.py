"""LoRA adapters as PEFT, mlx-lm and llama.cpp save them, read as changes to a model's weights."""
