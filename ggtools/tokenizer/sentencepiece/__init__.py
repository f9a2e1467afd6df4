"""SentencePiece BPE, as in Llama 2: characters are merged, and unknown ones become bytes."""
