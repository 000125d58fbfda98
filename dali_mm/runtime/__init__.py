"""The machinery behind a loader: its rank and device, its threads, and its statistics."""
