"""Reads conversations in the styles of the usual fine-tuning tools."""
