"""The encoders: BERT, RoBERTa, XLM-RoBERTa, ModernBERT and nomic-bert."""
