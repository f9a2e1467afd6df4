"""GPT-NeoX and Pythia: LayerNorm, biases, and RoPE on a part of each head."""
