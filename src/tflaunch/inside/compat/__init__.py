"""The only code that knows a version or a private name of TensorFlow or Keras."""
