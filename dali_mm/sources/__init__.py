"""Turns each row of a dataset into a ``Sample``. ``open.py`` is the way in."""
