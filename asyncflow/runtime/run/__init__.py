"""One run that this worker owns. Nothing here knows what an attempt is."""
