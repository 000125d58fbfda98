"""Plans which samples go into each step, as a pure function of the recipe, the seed and the position."""
