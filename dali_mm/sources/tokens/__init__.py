"""Sources for the format ``tokens``: token stores, and the raw rows that are mixed with them."""
