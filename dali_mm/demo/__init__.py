"""A small synthetic dataset whose true geometry is known."""
