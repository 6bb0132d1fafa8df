"""Selects a backend, or a route within the Triton backend, for part of a test."""

import os
import sys
from unittest import mock


def use_torch_backend():
    """A context in which calls give the expected values for a test of the kernels."""
    return mock.patch.dict(os.environ, FASTSAMPLE_BACKEND="torch")


def patch_launch_code(monkeypatch, name, value, skipped_module=None):
    """Replace `name` in each module of the Triton backend that defines or imports it."""
    import fastsample._triton  # noqa: F401

    modules = [
        module
        for module_name, module in sys.modules.items()
        if module_name.startswith("fastsample._triton.") and module is not skipped_module and hasattr(module, name)
    ]
    assert modules, f"the Triton backend has no {name}"
    for module in modules:
        monkeypatch.setattr(module, name, value)
