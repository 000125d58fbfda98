"""Posed scenes on disk. A layout is one file in ``layouts/``, and one line in its registry."""
