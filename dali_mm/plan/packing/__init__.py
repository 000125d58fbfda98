"""Chooses which of the waiting samples go into each sequence."""
