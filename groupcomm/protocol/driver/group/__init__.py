"""The driver's state for one group: its members, its queue, and the verdicts on its calls."""
