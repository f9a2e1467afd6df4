"""Cohere2 (Command R7B and Command A): attention and the feed-forward layer side by side."""
