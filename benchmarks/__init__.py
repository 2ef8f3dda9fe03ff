"""Measurements beside other libraries, and soaks. The Makefile runs them."""
