"""Reads scenes of posed images from disk.

Each supported folder layout is one module in ``layouts/`` and one entry of ``layouts.LAYOUTS``.
"""
