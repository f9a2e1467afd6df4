"""gpt-oss: attention sinks, and experts whose gate and up outputs alternate."""
