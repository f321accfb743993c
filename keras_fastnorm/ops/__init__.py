"""The computations: a spec and a plain reference for each, and the choice of a kernel."""
