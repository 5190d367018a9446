import os
from unittest import mock

# The unit tests compute in the test's own process, which must not take a real GPU.
with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3"):
    import tensorflow as tf

    tf.config.list_physical_devices()
