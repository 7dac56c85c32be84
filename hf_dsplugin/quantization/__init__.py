"""Which tensors represent a slice: bitsandbytes' formats, and linear layers that compute on them."""
