"""Every use of a private name of Keras or TensorFlow, so that a new release breaks one place."""
