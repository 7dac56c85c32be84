"""Which slice of each tensor a rank holds, and the layers that compute with slices."""
