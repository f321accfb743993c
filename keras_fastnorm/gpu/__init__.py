"""The Triton kernels. They know no framework; `backends/torch/` launches them."""
