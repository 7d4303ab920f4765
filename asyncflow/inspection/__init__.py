"""Runs as people read them. The command line and the dashboard both show what is made here."""
