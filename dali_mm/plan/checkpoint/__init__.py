"""Saves a position as a state, and finds the position from which saved states go on."""
