"""The control protocol between tasks and the driver, as state machines that do no I/O.

Nothing here uses a socket, a thread or a clock, so the simulator can run the same code as the real
driver and tasks. `driver/` and `task/` hold the two sides, and the modules here are shared by both.
"""
