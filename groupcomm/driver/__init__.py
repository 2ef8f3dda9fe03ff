"""The driver as a program: sockets, a clock and storage around `core.registry`."""
