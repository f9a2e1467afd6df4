"""WordPiece: the longest match first, word by word."""
