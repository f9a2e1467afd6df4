"""A Hugging Face model as transformers would understand it, whichever way it was saved."""
