"""Reading a run's history: pages, read strategies, restoring and queries."""
