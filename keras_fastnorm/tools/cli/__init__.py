"""`python -m keras_fastnorm doctor` and `bench`."""
