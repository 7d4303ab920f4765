"""Storing once what the values of a run have in common. `core/excerpts.py` has the stored form."""
