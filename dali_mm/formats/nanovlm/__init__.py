"""``format: nanovlm``: batches for the nanoVLM trainer."""
