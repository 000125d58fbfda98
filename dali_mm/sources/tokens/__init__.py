"""Token stores and the rows that are mixed with them."""
