"""What runs behind the loader: its place in a job, its threads and its accounts."""
