"""Taking part in Keras's `fit`, `evaluate` and `predict`. Keras still runs its own loop."""
