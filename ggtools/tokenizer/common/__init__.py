"""What each kind of tokenizer builds on. No kind is named here."""
