"""A task that answers the coordinator's requests."""
