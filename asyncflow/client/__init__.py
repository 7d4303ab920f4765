"""Starting, finding and steering runs, without executing any."""
