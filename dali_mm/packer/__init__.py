"""Ids, indexes, RoPE positions and masks beside the pixels."""
