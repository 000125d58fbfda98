"""``format: padded``: batches with one markup row in each padded sequence."""
