"""One process among many: which runs it holds, how they come and go, and its own opening and closing."""
