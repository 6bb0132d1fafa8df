"""Draws from torch's generators that stay the same when the compiler recomputes them in the backward pass."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.checkpoint import CheckpointPolicy

from .internals import find_joint_graph


def draw_random_bits(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Uniform positive int64 values on the device of `like`."""
    if generator is not None:
        return torch.randint(1, 2**63 - 1, shape, device=like.device, generator=generator)
    if is_compiling():
        return torch.ops.fastsample.draw_random_bits.default(shape, like.device)
    return torch.randint(1, 2**63 - 1, shape, device=like.device)


@contextlib.contextmanager
def restore_rng_on_recompute() -> Iterator[None]:
    """Make the compiler restore the generator's state if it recomputes the enclosed operations in the backward pass.

    Under an `activation_memory_budget` it may recompute any operation, but it restores the state only for those that
    are tagged as checkpointed. `torch.utils.checkpoint` cannot add the tag, because the compiler rejects checkpointed
    random operations in a graph that turns out to have no backward pass.
    """
    graph = find_joint_graph()
    node_count = 0 if graph is None else len(graph.nodes)
    yield
    for node in [] if graph is None else list(graph.nodes)[node_count:]:
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)


def _draw_while_tracing(shape: Sequence[int], device: torch.device) -> Tensor:
    with restore_rng_on_recompute():
        return torch.randint(1, 2**63 - 1, shape, device=device)


# An operator without a kernel of its own: its body runs later, when the compiler traces the backward pass.
_LIBRARY = torch.library.Library("fastsample", "FRAGMENT")
_LIBRARY.define(
    "draw_random_bits(SymInt[] shape, Device device) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded],
)
_LIBRARY.impl("draw_random_bits", _draw_while_tracing, "CompositeImplicitAutograd")
