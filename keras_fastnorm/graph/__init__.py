"""From calls of layers to a graph of ops, and from that to a program that runs."""
