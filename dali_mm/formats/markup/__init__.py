"""``format: padded``, for video models whose rows are inline markup."""
