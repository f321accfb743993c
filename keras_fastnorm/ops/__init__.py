"""The computations, one module per route. Nothing here knows of layers or models."""
