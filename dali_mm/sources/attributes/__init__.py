"""Datasets of pictures with attributes."""
