"""What makes a run's bits depend neither on its tasks nor on its faults."""
