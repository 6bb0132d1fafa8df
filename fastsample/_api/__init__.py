"""The public operations. Each validates its arguments and calls a primitive."""
