"""Times collectives, and checks what they return."""
