"""``format: transformers``, with one file for each model family."""
