"""Reads rows that are one string with inline pictures and videos."""
