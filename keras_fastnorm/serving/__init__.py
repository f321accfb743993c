"""What `Predictor` runs: the plan of one call, how it is recorded, and its buffers."""
