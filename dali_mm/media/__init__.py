"""From bytes to sizes or pixels."""
