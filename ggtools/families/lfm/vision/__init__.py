"""The image encoders of LFM2-VL and LFM3-VL."""
