"""Arrays, tensors, numbers and containers: taking them apart, packing them, folding them."""
