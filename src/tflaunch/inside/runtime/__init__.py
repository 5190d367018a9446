"""The spec's `runtime` keys, and `--trace`."""
