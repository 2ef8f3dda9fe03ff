"""Sockets and shared memory: the control link to the driver, and data links between tasks."""
