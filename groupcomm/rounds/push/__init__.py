"""One-way messages from the coordinator, of which large ones travel in slices."""
