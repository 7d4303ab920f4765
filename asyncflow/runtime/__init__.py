"""Executing runs: claiming them, running their states, and committing what comes of it."""
