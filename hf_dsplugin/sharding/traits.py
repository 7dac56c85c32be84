"""How each family can be decoded."""

FUSED = {"llama", "mistral", "qwen2", "qwen3"}  # the fused decoder computes them
STEPPED = {*FUSED, "opt"}  # their own forward gives a left-padded batch the results of its rows alone
