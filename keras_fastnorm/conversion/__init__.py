"""Changes what an existing model's layers run, and leaves the layers as they are."""
