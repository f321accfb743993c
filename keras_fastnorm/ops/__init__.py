"""One file for each op: how it is read from a layer, its attributes, shapes, formula and gradient.

No framework is imported here.
"""
