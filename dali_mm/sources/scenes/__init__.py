"""Posed RGB-D scenes on disk. A layout is one file here, and one line in ``layouts.py``."""
