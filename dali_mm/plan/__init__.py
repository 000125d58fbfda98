"""From Samples to Steps: a pure function of recipe, seed and position."""
