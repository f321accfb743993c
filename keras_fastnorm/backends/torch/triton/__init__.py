"""Our Triton kernels, the launches that make up each op, and their trials at first use."""
