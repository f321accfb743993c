"""What users run on a model besides training it: measuring, rewriting, and the command line."""
