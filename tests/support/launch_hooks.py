"""The ways in which a profiler can set Triton's launch hooks."""

from unittest import mock

from triton import knobs

# The enter hook, the exit hook, and the calls that one launch must make.
HOOK_CASES = {
    "no hooks": ("empty chain", "empty chain", []),
    "chains": ("chain", "chain", ["enter", "exit"]),
    "functions": ("function", "function", ["enter", "exit"]),
    "None": (None, None, []),
    "only an enter function": ("function", None, ["enter"]),
    "only an exit chain": ("empty chain", "chain", ["exit"]),
    "only an exit function": (None, "function", ["exit"]),
}


def record_hook_calls(case, launch):
    """Call `launch` under the hooks of a case, and return the hook calls that it made."""
    calls = []

    def make_hook(kind, name):
        if kind == "function":
            return lambda metadata: calls.append(name)
        chain = kind and knobs.HookChain()
        if kind == "chain":
            chain.add(make_hook("function", name))
        return chain

    enter_kind, exit_kind, _ = HOOK_CASES[case]
    hooks = {"launch_enter_hook": make_hook(enter_kind, "enter"), "launch_exit_hook": make_hook(exit_kind, "exit")}
    with mock.patch.multiple(knobs.runtime, **hooks):
        launch()
    return calls
