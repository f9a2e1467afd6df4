"""EXAONE 4: norms after each branch and on each head."""
