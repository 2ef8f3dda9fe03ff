"""`Elastic`, for DDP loops that tasks may leave and enter, with its sampler and optimizers."""
