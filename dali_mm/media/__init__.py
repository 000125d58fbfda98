"""Reads the sizes and pixels of image, depth and video files."""
