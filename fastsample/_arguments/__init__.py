"""Validates the arguments of a public call into a `Request` and an `RngState`."""
