"""Where simulated machines are, and so what their probes find."""

FAST, SLOW = 1e8, 1e6


class Geography:
    """`kind` says how the driver learns of it: by labels, by measuring, or not at all."""

    def __init__(self, draw):
        self._draw = draw
        self.kind = draw.choice(["", "labelled", "measured", "measured"])
        self.redraw()

    def redraw(self):
        self._regions, self._homes = self._draw.choice(["x", "xy", "xyz"]), {}

    def home(self, machine):
        """A slow host is a region of its own."""
        return self._homes.setdefault(machine, self._draw.choice([*self._regions * 3, machine]))

    def describe(self, machine):
        """The machine and the label that a task gives the driver."""
        return machine * bool(self.kind), self.home(machine) * (self.kind == "labelled")

    def rate(self, one, other):
        return FAST if self.home(one) == self.home(other) else SLOW
