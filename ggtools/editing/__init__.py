"""Plans the files that `edit` and `repair` write: the same bytes under other metadata."""
