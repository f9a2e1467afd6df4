"""The image encoder of Pixtral, which Mistral 3 shares."""
