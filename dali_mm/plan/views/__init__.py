"""Chooses the frames, crops, sizes and colours of views."""
