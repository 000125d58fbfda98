"""Reads what ``dali-mm prepare`` writes: tar shards, and the indexes that planning reads."""
