"""`init`, and what the build of its image runs."""
