"""What ``dali-mm prepare`` does: from a recipe's raw files to shards."""
