"""Ranks: how they find each other, agree, fail together and sum tensors."""
