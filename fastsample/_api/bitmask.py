"""Packs sets of tokens into int32 bitmasks."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments.scalars import check_count
from .._arguments.tensors import move_to_device, upload_tensor
from .._arguments.token_sets import RaggedIds, TokenSet, check_token_set
from .._ops.internals import is_plain
from .._request import MAX_VOCAB_SIZE, PADDING

_WORD_BITS = 32


def bitmask(vocab_size: int, *, allowed: TokenSet | None = None, banned: TokenSet | None = None) -> Tensor:
    """Pack the tokens that are allowed and not banned into a mask for the ``bitmask`` argument of :func:`sample`.

    Args:
        vocab_size (int): V, the last dimension of the logits.
        allowed (Tensor or list, optional): A bool mask ``[..., V]``, int32 or int64 ids ``[..., n]`` padded with -1, or
            nested lists of ids whose innermost lists may differ in length. Default: all tokens.
        banned (Tensor or list, optional): The same forms. Its leading shape and that of ``allowed`` broadcast: they
            have the same number of dimensions, unless one is a single row. Default: no tokens.

    Returns:
        int32 ``[..., ceil(V / 32)]`` on the arguments' device, in which bit ``t % 32`` of word ``t // 32`` is set if
        token t is allowed.

    Raises:
        TypeError: If an argument is neither a bool mask nor int32 or int64 ids.
        ValueError: If the shapes do not match, an id is outside the vocabulary, or integers look like a 0/1 mask.
            For ids on CUDA, the last two trigger a device-side assertion instead.

    Example:
        >>> mask = fs.bitmask(40, allowed=[[0, 1, 2], [33]], banned=[1])
        >>> mask.tolist()
        [[5, 0], [0, 2]]
        >>> fs.sample(torch.arange(40.0).expand(2, -1), temperature=0, bitmask=mask)
        tensor([ 2, 33])
    """
    vocab_size = check_count("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
    if allowed is None:
        words = ~_pack_tokens("banned", [] if banned is None else banned, vocab_size)
        if vocab_size % _WORD_BITS:
            words[..., -1] &= 2 ** (vocab_size % _WORD_BITS) - 1
        return words
    words = _pack_tokens("allowed", allowed, vocab_size)
    if banned is None:
        return words
    banned_words = _pack_tokens("banned", banned, vocab_size)
    _check_leading_shapes(words.shape[:-1], banned_words.shape[:-1])
    if words.is_cpu:
        words = move_to_device("allowed", words, torch.int32, banned_words)
    return words & ~move_to_device("banned", banned_words, torch.int32, words)


def unpack_bitmask(mask: Tensor, vocab_size: int) -> Tensor:
    """Whether `mask [..., words]` allows each token, as bool `[..., vocab_size]`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=mask.device)
    bits = (mask.clone(memory_format=torch.contiguous_format).view(torch.uint8).unsqueeze(-1) >> shifts & 1).flatten(-2)
    return pad(bits, (0, vocab_size - bits.shape[-1])).view(torch.bool)


def _check_leading_shapes(allowed: torch.Size, banned: torch.Size) -> None:
    if len(allowed) == len(banned):
        is_valid = all(left == right or left == 1 or right == 1 for left, right in zip(allowed, banned, strict=True))
    else:  # `[B]` against `[B, T]` would broadcast along T
        is_valid = math.prod(allowed if len(allowed) < len(banned) else banned) == 1
    if not is_valid:
        raise ValueError(
            "allowed and banned must have the same leading shape (1s allowed), unless one is a single row, "
            f"got {list(allowed)} and {list(banned)}"
        )


def _pack_tokens(name: str, value: TokenSet, vocab_size: int) -> Tensor:
    """The words `[..., ceil(vocab_size / 32)]` in which the bits of the given tokens are set."""
    tokens, word_count = check_token_set(name, value, vocab_size), (vocab_size + _WORD_BITS - 1) // _WORD_BITS
    if not isinstance(tokens, RaggedIds):
        return _pack_flags(tokens) if tokens.dtype is torch.bool else _pack_ids(tokens, word_count)
    # The rows are packed as one long row, so that none is padded to the length of the longest.
    ids, row_lengths, leading = tokens
    row_starts = torch.arange(len(row_lengths), device="cpu") * (word_count * _WORD_BITS)
    offsets = row_starts.repeat_interleave(torch.tensor(row_lengths, device="cpu"), output_size=len(ids))
    bit_indices = torch.where(ids == PADDING, PADDING, ids + upload_tensor(offsets, ids.device))
    return _pack_ids(bit_indices, len(row_lengths) * word_count).view(*leading, word_count)


def _pack_ids(ids: Tensor, word_count: int) -> Tensor:
    """Pack int64 ids `[..., n]`, padded with -1. Temporaries are proportional to the ids and the result."""
    if not is_plain(ids) or ids.shape[-1] >= word_count:  # one flag for each token is faster than sorting many ids
        flags = ids.new_zeros((), dtype=torch.bool).expand(*ids.shape[:-1], word_count * _WORD_BITS + 1)
        return _pack_flags(flags.scatter(-1, ids + 1, True)[..., 1:])  # column 0 receives the padding
    # Adding bits sets them only if each is added once, so duplicates and padding add 0.
    ids = ids.sort().values
    is_distinct = ids != pad(ids, (1, 0), value=PADDING)[..., :-1]
    bits = (is_distinct.long() << ids % _WORD_BITS).int()
    return bits.new_zeros(*ids.shape[:-1], word_count).scatter_add_(-1, ids.clamp_min(0) // _WORD_BITS, bits)


def _pack_flags(flags: Tensor) -> Tensor:
    """Pack bool `[..., V]` one byte at a time, so that no temporary is larger than the flags."""
    bits = pad(flags, (0, -flags.shape[-1] % _WORD_BITS)).to(torch.uint8).unflatten(-1, (-1, 8))
    bits *= 1 << torch.arange(8, dtype=torch.uint8, device=flags.device)
    return bits.sum(-1, dtype=torch.uint8).contiguous().view(torch.int32)
