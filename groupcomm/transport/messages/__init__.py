"""Carries single messages over data links, for `send`, `recv` and rounds."""
