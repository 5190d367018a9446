"""A run beside its baseline."""
