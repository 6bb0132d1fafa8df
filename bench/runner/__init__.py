"""How it is timed: inputs, timers, subprocesses and the checkpoint."""
