"""The ZeroMQ connections from tasks, launchers and commands to the driver."""
