"""Starts and watches local tasks."""
