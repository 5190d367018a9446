"""What runs in the job's own Python processes.

It may be loaded by an interpreter where tflaunch is not installed, so it uses only Python 3.8's standard library,
TensorFlow with its NumPy, and Keras.
"""
