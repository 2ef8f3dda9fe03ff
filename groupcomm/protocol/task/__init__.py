"""A task's side of the control protocol: its calls, and the drivers that it follows."""
