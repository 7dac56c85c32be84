"""How do gradients, data and optimizer state follow the weights?"""
