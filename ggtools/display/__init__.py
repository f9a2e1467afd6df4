"""Results as text, for the commands and for a notebook. Nothing here prints.

Results' types are imported for annotations only, so any package can give its own a `__repr__`.
"""
