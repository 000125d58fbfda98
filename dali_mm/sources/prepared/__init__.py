"""A source that ``dali-mm prepare`` has written: tar shards, and an index that planning reads."""
