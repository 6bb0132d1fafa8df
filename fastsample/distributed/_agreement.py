"""Checks that all ranks make the same valid call, before the size of any message depends on their arguments.

Every call starts with an all-gather of one fixed-size header from each rank: a hash of its arguments, the range of
its ids, and a seed. A rank whose arguments are invalid sends a header too, so that the others do not wait for it.
"""

import hashlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from .._ops.assertions import assert_condition
from .._ops.internals import is_tracing
from .._request import Request, get_named_settings
from ._shards import Shard, gather_from_ranks

_HEADER_SIZE = 4
_FAILURE = -1  # fills the header of a rank whose arguments are invalid
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # any large odd number


class Agreement(NamedTuple):
    starts: Tensor  # the first id of each rank
    seed: Tensor  # the first rank's
    # The result of the check, always 0. Adding it to a message stops the compiler from sending that before the check.
    status: Tensor


def check_agreement(shard: Shard, request: Request, others: dict[str, Any], seed: int | Tensor = 0) -> Agreement:
    """Check that the shards partition the vocabulary, and that all ranks have the same request and `others`."""
    logits = shard.logits
    arguments = get_named_settings(request) | others | {"raise_on_invalid": request.raise_on_invalid}
    arguments |= {f"size {dim}": size for dim, size in enumerate(request.logits.shape)} | {"dtype": logits.dtype}
    tensors = [value.detach() for value in arguments.values() if isinstance(value, Tensor)]
    integers = [value for value in arguments.values() if type(value) in (int, SymInt)]
    description = " ".join([f"{name}={_describe_value(value)}" for name, value in arguments.items()])
    digest = (_hash_operator if is_tracing() else _hash_arguments)(description, tensors, integers, logits.device)
    zero = logits.new_zeros(1, dtype=torch.int64)
    header = torch.cat([digest, zero + shard.start, zero + (shard.start + logits.shape[-1]), zero + seed])
    headers = gather_from_ranks(header, shard.group)
    status = (_check_operator if is_tracing() else _check_headers)(headers, shard.vocab_size, None)
    return Agreement(headers[:, 1], headers[0, 3], status)


def report_failure(error: Exception, shard: Any, group: Any) -> Tensor:
    """Tell the other ranks that this rank's arguments raised `error`, and raise.

    Under torch.compile both happen when the graph runs, and this returns a placeholder `[...]` for the result.
    """
    if not dist.is_initialized():
        raise error
    is_tensor = isinstance(shard, Tensor)
    device = shard.device if is_tensor else "cuda" if "nccl" in dist.get_backend(group) else "cpu"
    headers = gather_from_ranks(torch.full((_HEADER_SIZE,), _FAILURE, device=device), group)
    if is_dynamo_compiling():
        # The compiler defers the formatting of a message that holds a dynamic size, and `repr` then gives "<str ...>".
        is_deferred = repr(error.args[0]).startswith("<")
        message = "this rank's arguments are invalid; an eager call names the cause" if is_deferred else error.args[0]
        return _check_operator(headers, 0, message).expand(shard.shape[:-1] if is_tensor else ())
    if isinstance(error, ValueError) or (headers == _FAILURE).all():
        raise error
    raise ValueError(f"the ranks disagree, and this rank's arguments are invalid: {error}") from error


def _check_headers(headers: Tensor, vocab_size: int, error_message: str | None) -> Tensor:
    if error_message is not None:
        raise ValueError(error_message)
    digests, starts, stops, _ = headers.unbind(1)
    assert_condition(
        (starts != _FAILURE).all(), "the ranks disagree: another rank's arguments are invalid, and its error says why"
    )
    assert_condition(
        (digests == digests[0]).all(),
        "the ranks disagree: all must pass the same batch shape, dtype, vocab_size, tokens, settings and seeds",
    )
    assert_condition(
        (pad(starts, (0, 1), value=vocab_size).sort().values == pad(stops, (0, 1)).sort().values).all(),
        "the ranks' shards must cover each id below vocab_size exactly once; check vocab_start",
    )
    return headers.new_zeros(())


def _describe_value(value: Any) -> str:
    """Tensors and integers are hashed separately, since a compiled graph does not know their values."""
    return "tensor" if isinstance(value, Tensor) else "int" if type(value) in (int, SymInt) else str(value)


def _hash_arguments(description: str, tensors: list[Tensor], integers: list[int], device: torch.device) -> Tensor:
    """A 64-bit hash `[1]`, computed without a host sync."""
    host_hash = hashlib.sha256(repr((description, [tensor.shape for tensor in tensors], integers)).encode())
    digest = torch.full((1,), int.from_bytes(host_hash.digest()[:8], signed=True), device=device)
    return _hash_last_dim(torch.cat([digest, *map(_to_words, tensors)])) if tensors else digest


def _to_words(tensor: Tensor) -> Tensor:
    """Flat integers that depend on the tensor's bits. An expanded row gives the same words as copies of it."""
    if tensor.is_floating_point():
        tensor = tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int64)
    if tensor.ndim < 2:
        return tensor.flatten()
    distinct_rows = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride()[:-1])]
    return _hash_last_dim(distinct_rows).expand(*tensor.shape[:-1], 1).flatten()


def _hash_last_dim(words: Tensor) -> Tensor:
    """Reduce the last dimension to one word, which depends on the order of the words."""
    mixed = torch.add(words, torch.arange(words.shape[-1], device=words.device), alpha=_HASH_MULTIPLIER)
    mixed.bitwise_xor_(mixed >> 31).mul_(_HASH_MULTIPLIER)
    return mixed.bitwise_xor_(mixed >> 29).sum(-1, True)


_hash_operator = torch.library.custom_op("fastsample::hash_arguments", _hash_arguments, mutates_args=())
_hash_operator.register_fake(lambda *arguments: torch.empty(1, dtype=torch.int64, device=arguments[-1]))
_check_operator = torch.library.custom_op("fastsample::check_headers", _check_headers, mutates_args=())
_check_operator.register_fake(lambda headers, *_: headers.new_empty(()))
