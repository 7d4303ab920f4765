"""One module for each suite. Its `CASES` are functions that take a `Bench` and yield tables."""
