"""Chooses the files and rows of a source: its paths, splits, subsets and held-out rows."""
