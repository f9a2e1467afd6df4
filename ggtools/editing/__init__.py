"""Plans the files that `edit` writes: the same tensors under other metadata."""
