"""Random access to the rows of JSON, JSONL, Parquet, Arrow and tar files, without loading them whole."""
