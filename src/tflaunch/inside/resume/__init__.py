"""Saving training as it goes, and resuming it."""
