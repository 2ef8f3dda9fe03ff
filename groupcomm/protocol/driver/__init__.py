"""The driver's side of the control protocol. `registry` is its entry point."""
