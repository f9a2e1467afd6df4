"""What Ollama needs to give a model the prompt of its own chat template."""
