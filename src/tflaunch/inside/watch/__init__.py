"""Observing what a job reads, for its fingerprint."""
