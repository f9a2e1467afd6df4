"""From a source to planned files: its translation, the types of its tensors, and calibration."""
