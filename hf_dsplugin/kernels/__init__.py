"""Triton kernels. Import them only where they will run: a CPU install has no Triton."""
