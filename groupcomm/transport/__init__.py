"""Sockets and shared memory: the control link to the driver, and data links between tasks.

The modules here are helpers that the folders share, and `epoch_links`, which opens the links for
collectives.
"""
