"""The same calls get the same outcomes, in the same order."""
