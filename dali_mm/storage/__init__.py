"""From a path to bytes."""
