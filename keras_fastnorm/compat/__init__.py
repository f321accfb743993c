"""Every use of a private name of Keras, so that a new release breaks one place."""
