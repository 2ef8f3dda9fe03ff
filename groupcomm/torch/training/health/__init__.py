"""The checks with which a run notices hangs, bad batches, NaNs and replicas that drift apart."""
