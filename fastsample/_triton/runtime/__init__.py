"""Compiles and launches kernels, and lays out their workspace."""
