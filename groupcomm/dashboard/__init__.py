"""A read-only page, metrics and health over HTTP."""
