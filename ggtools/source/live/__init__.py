"""A transformers or PEFT model in memory, as the folders that saving it would give.

Only the objects' own methods are called: a program that has a model has imported torch itself.
"""
