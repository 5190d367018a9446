"""The kinds of step that run on the replicas: Keras's built-in one, and a model's own."""
