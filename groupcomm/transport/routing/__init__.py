"""Finds a path for a link between machines: direct, dialled back or relayed."""
