"""The pieces that families share. Each base class here is a plain decoder."""
