"""`ShardedTensor`: the one kind of parameter under TP, ZeRO-3 and offload. To all code but ours it is the whole."""
