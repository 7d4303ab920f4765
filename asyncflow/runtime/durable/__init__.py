"""A file for each thing that a state can await."""
