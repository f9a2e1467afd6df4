"""MiniMax-M2: experts behind a sigmoid router, and norms across all heads."""
