"""Decides, during the backward pass, whether the gradient may be written over the logits."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._ops import internals


def can_overwrite(logits: Tensor, node: Any, forward_alias_count: int) -> bool:
    """Whether `node`, the running autograd node that saved `logits`, is the last to need their values.

    `forward_alias_count` is `count_aliases(logits)` at the forward pass. A newer alias may be saved in another graph.
    """
    return (
        internals.is_plain(logits)
        and not internals.is_graph_retained()
        and _has_writable_layout(logits)
        and not _has_sibling_views(logits)
        and internals.count_aliases(logits) <= forward_alias_count
        and not _is_saved_elsewhere(logits, node)
    )


def _has_writable_layout(logits: Tensor) -> bool:
    """Whether the logits have a unit last stride, at most two leading strides, and rows that cannot overlap."""
    dims = [(size, stride) for size, stride in zip(logits.shape[:-1], logits.stride()[:-1], strict=True) if size != 1]
    is_unmergeable = [stride != size * inner for (_, stride), (size, inner) in itertools.pairwise(dims)]
    if not logits.numel() or logits.stride(-1) != 1 or sum(is_unmergeable) > 1:
        return False
    pairs = itertools.combinations([*dims, (logits.shape[-1], 1)], 2)
    return all(
        stride > 0 and (stride >= other_size * other_stride or other_stride >= size * stride)
        for (size, stride), (other_size, other_stride) in pairs
    )


def _has_sibling_views(logits: Tensor) -> bool:
    """Views share one version counter, so overwriting one chunk of a tensor would invalidate the other chunks."""
    return logits.numel() < internals.get_view_base(logits).numel() and internals.count_aliases(logits) > 2


def _is_saved_elsewhere(logits: Tensor, node: Any) -> bool:
    """Whether another node holds the logits' memory, or may hold it behind a saved-tensor hook.

    Autograd's version check is not enough: it is off for hooks, and for the views that a compiled graph saves.
    """
    first_number, node_number = _get_producer_number(logits), internals.get_sequence_number(node)
    if first_number > node_number:  # the nodes were created on different threads
        return True
    nodes = set(_iterate_nodes_since(first_number))
    if node not in nodes:  # the backward pass was not started from Python
        return True
    numbers = {number for number in map(internals.get_sequence_number, nodes) if number < node_number}
    if first_number >= 0 and len(numbers) < node_number - first_number:
        return True  # a node outside this pass was created after the logits, and may belong to a later pass
    address = internals.get_data_address(logits)
    return any(
        tensor is None or (other is not node and internals.get_data_address(tensor) == address)
        for other in nodes
        for tensor in internals.iterate_saved_tensors(other)
    )


def _get_producer_number(logits: Tensor) -> int:
    """The sequence number of the node that computed the logits, or -1 if they are a leaf or a view of one."""
    producer = internals.get_view_base(logits).grad_fn
    return -1 if producer is None else internals.get_sequence_number(producer)


def _iterate_nodes_since(first_number: int) -> Iterator[Any]:
    """The nodes of the running backward pass from this sequence number on. Older ones cannot have seen the logits."""
    pending, visited = internals.find_backward_roots(), {None}
    while pending:
        node = pending.pop()
        if node not in visited and internals.get_sequence_number(node) >= first_number:
            visited.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]
