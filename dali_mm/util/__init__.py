"""Helpers that know nothing of data loading: threads, limits, seeds, parsing and compiled functions."""
