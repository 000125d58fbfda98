"""``format: tokens``: batches of text ids and image codes, as UniDisc trains on."""
