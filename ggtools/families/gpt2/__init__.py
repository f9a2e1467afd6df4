"""GPT-2: learned positions, LayerNorm, and Conv1D weights, which are stored transposed."""
