"""Decoding loops, and the state that they keep between steps."""
