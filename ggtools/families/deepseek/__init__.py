"""DeepSeek-V3, and the families built like it: latent attention and a sigmoid router."""
