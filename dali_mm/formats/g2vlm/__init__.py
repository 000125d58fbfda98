"""``format: g2vlm``: batches for the G2VLM trainer."""
