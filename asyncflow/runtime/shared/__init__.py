"""What all of a worker's runs share. Nothing here knows what a run is."""
