"""What users write with: machines, tasks, events, and the functions that a running state calls."""
