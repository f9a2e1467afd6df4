"""Makes a folder of GGUF files that is ready for the hub."""
