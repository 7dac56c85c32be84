"""Benchmarks of hf_dsplugin beside its peers. The commands never import torch: only `workers` do."""
