"""The vocabulary that every source and format shares, and the recipe."""
