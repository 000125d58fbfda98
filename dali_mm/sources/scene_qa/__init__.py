"""Reads questions about a few posed frames."""
