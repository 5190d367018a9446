"""Saving a fit at the end of each epoch, and resuming it."""
