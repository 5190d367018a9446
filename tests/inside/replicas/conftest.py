import tensorflow as tf

# The unit tests compute in the test's own process, which must not take a real GPU.
tf.config.set_visible_devices([], "GPU")
