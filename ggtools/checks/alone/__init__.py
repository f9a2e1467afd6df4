"""What can be told of a GGUF file without its source."""
