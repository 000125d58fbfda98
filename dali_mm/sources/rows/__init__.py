"""Rows by number from JSON, JSONL and Parquet files, which are indexed and never loaded whole."""
