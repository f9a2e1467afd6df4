"""OLMo: norms follow each branch, and those of queries and keys span all heads."""
