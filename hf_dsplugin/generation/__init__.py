"""Serving each rank's own call with the whole tensor-parallel group."""
