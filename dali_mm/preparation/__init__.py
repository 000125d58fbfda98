"""Implements ``dali-mm prepare``, which packs the raw files of a recipe into tar shards."""
