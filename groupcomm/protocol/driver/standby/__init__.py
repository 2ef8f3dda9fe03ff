"""How one of several drivers takes a group over, with a majority of its tasks."""
