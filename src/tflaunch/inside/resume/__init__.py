"""Saving training as it goes, and resuming it. docs/development.md says which file does what."""
