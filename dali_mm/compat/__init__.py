"""Drop-in parts for training scripts that people already have."""
