"""What the Trainers for Hugging Face and for Lightning share.

A framework's loop believes in the job as it started. Each of those first ranks is a *virtual rank*,
whose batches some present task computes. Only the gradients are a transaction: the framework steps
its optimizer once they are agreed.
"""
