"""Running a piece of the user's code once, and recording how it ended."""
