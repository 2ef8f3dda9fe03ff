"""What the Trainers for Hugging Face and for Lightning share.

A framework's loop believes in a fixed number of *virtual ranks*, whose batches the present tasks
share. For a replicated model only the gradients are a transaction: the framework steps its
optimizer once they are agreed. A sharded model's transaction includes that step.
"""
