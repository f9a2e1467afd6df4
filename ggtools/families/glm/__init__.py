"""GLM-4, dense and with experts. GLM-4-MoE-Lite is of the DeepSeek lineage."""
