"""The stateful sampler for inference engines."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._api.sample_with_logprobs import Mode, check_mode, sample_with_logprobs
from .._api.verify_draft import VerifiedDraft, check_draft
from .._arguments.adjustments import check_bitmask
from .._arguments.scalars import check_count, check_number
from .._arguments.tensors import check_logits, check_memory, check_values
from .._ops.backends import select_backend
from .._ops.primitives import MODES
from .._request import MAX_VOCAB_SIZE, PADDING, ROW_STEP, to_signed_int64
from .._sampler_state import allocate_state
from .sampler_filters import FilterTables, list_features
from .sampler_steps import sample_and_record, verify_and_record
from .sampling_params import SamplingParams
from .slot_encoding import check_request, to_id_tensor, write_slot

type TokenIds = Sequence[int] | Tensor


class SamplerOutput(NamedTuple):
    """The result of :meth:`Sampler.sample_tokens`. The last four fields are None unless ``top_n`` is given.

    Attributes:
        tokens: int64 ``[B]``; -1 for an invalid row, and for a slot that is -1, free, finished or repeated.
        finished: bool ``[B]``; True after a stop token or ``max_tokens`` tokens, and wherever the token is -1.
        logprobs: ``[B]``, each token's log-probability under ``mode``.
        ranks: int64 ``[B]``, each token's rank under ``mode``; 1 is the best, and ties go to the lower id.
        top_tokens: int64 ``[B, top_n]``, best first.
        top_logprobs: ``[B, top_n]``, their log-probabilities.
    """

    tokens: Tensor
    finished: Tensor
    logprobs: Tensor | None
    ranks: Tensor | None
    top_tokens: Tensor | None
    top_logprobs: Tensor | None


class Sampler:
    """Samples for a changing batch of requests, and keeps each request's state on the device.

    A seeded request gets the tokens of :func:`sample` under its settings and history, whatever else is in the batch.
    One CUDA graph of :meth:`sample_tokens` serves any later mix of requests (see ``extra_filters``). Calls take effect
    in the order of the current stream, and a sampler is not thread-safe.

    Args:
        vocab_size (int): V, the width of the logits.
        max_requests (int): The number of slots. Each takes 4.25 bytes for each token id, plus 22 KB.
        device (torch.device or str, optional): The device of the logits. Default: torch's default device.
        extra_filters (bool): Makes every step apply top-n-sigma, typical-p, epsilon, eta, XTC, DRY and
            ``filter_order``, so that a captured step can serve requests with those. Such a step is much slower.
            Otherwise a step applies one only while a request uses it, and none once a step has been captured.
            Default: False.

    Raises:
        ValueError: If ``vocab_size`` is not from 1 to 2**26, or ``max_requests`` is below 1.

    Example:
        >>> sampler = fs.Sampler(vocab_size=4, max_requests=8)
        >>> slot = sampler.add_request(fs.SamplingParams(temperature=0, presence_penalty=5.0, max_tokens=2))
        >>> logits = torch.tensor([[0.0, 3.0, 2.0, 1.0]])
        >>> sampler.sample_tokens(logits, [slot])[:2]
        (tensor([1]), tensor([False]))
        >>> sampler.sample_tokens(logits, [slot])[:2]
        (tensor([2]), tensor([True]))
        >>> sampler.remove_request(slot)
    """

    def __init__(
        self,
        vocab_size: int,
        max_requests: int,
        *,
        device: torch.device | str | int | None = None,
        extra_filters: bool = False,
    ) -> None:
        self.vocab_size = check_count("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
        self.max_requests = check_count("max_requests", max_requests, 1)
        self.device = torch.empty(0, device=device).device  # with its index
        with torch.inference_mode(False):  # inference tensors cannot be updated outside that mode
            self._state = allocate_state(self.max_requests, self.vocab_size, self.device)
        self._free_slots = list(range(self.max_requests))  # a heap
        self._used_slots: set[int] = set()
        self._steps: dict[torch.dtype, Callable[..., Any]] = {}  # the backend depends on the dtype
        if type(extra_filters) is not bool:
            raise TypeError(f"extra_filters must be True or False, got {extra_filters!r}")
        self._extra_filters = extra_filters
        self._filter_tables: FilterTables | None = None
        self._active_tables = self._get_filter_tables() if extra_filters else None  # None unless a step needs them
        self._was_captured = False
        self._watches_capture = self.device.type == "cuda" and not extra_filters

    def __getstate__(self) -> dict[str, Any]:
        """A copy binds steps of its own, since these hold the addresses of this sampler's state."""
        return vars(self) | {"_steps": {}}

    def add_request(
        self,
        params: SamplingParams,
        prompt_token_ids: TokenIds = (),
        output_token_ids: TokenIds = (),
        *,
        stream_index: int = 0,
    ) -> int:
        """Write a request to the lowest free slot. This needs no host sync unless the ids are on a GPU.

        Args:
            params (SamplingParams): The request's settings.
            prompt_token_ids (Sequence[int] or Tensor): The prompt, for ``repetition_penalty`` and ``bad_words_ids``.
                Ids outside the vocabulary are ignored. Default: ().
            output_token_ids (Sequence[int] or Tensor): The output so far, to resume a request. Default: ().
            stream_index (int): Selects an independent random stream under the seed, as in :func:`sample`. Default: 0.

        Returns:
            int: The request's slot, which is in use until :meth:`remove_request`.

        Raises:
            ValueError: If no slot is free, an id in ``params`` or ``output_token_ids`` is outside the vocabulary, or
                the output has already reached ``max_tokens``. Also if ``params`` has an extra filter, and a step was
                captured without ``extra_filters=True``. A refused request changes nothing.

        Example:
            >>> sampler = fs.Sampler(vocab_size=100, max_requests=8)
            >>> [sampler.add_request(fs.SamplingParams(seed=7), [5, 6], stream_index=copy) for copy in range(3)]
            [0, 1, 2]
        """
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a fastsample.SamplingParams, got {type(params).__name__}")
        stream_index = int(check_number("stream_index", stream_index))
        prompt = to_id_tensor("prompt_token_ids", prompt_token_ids)
        output = to_id_tensor("output_token_ids", output_token_ids)
        check_request(params, output, self.vocab_size)
        self._check_not_capturing("add_request")
        features = list_features(params)
        if features and self._was_captured:
            raise ValueError(
                f"a step of this sampler was captured in a CUDA graph that cannot apply {', '.join(features)}: "
                "construct it with Sampler(..., extra_filters=True)"
            )
        if not self._free_slots:
            raise ValueError(f"all max_requests={self.max_requests} slots are in use: call remove_request first")

        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if params.seed is None else params.seed
        seed, slot = to_signed_int64(seed + stream_index * ROW_STEP), self._free_slots[0]
        write_slot(self._state, slot, self.vocab_size, params, prompt, output, seed)
        if features:
            self._active_tables = self._get_filter_tables()
            self._active_tables.write_slot(slot, params, prompt, output)
        self._used_slots.add(heapq.heappop(self._free_slots))
        return slot

    def remove_request(self, slot: int) -> None:
        """Free a slot, whether or not its request has finished. This needs no host sync.

        Args:
            slot (int): A result of :meth:`add_request`.

        Raises:
            ValueError: If the slot is not in use.

        Example:
            >>> sampler = fs.Sampler(vocab_size=100, max_requests=1)
            >>> sampler.remove_request(sampler.add_request(fs.SamplingParams()))
        """
        slot = check_count("slot", slot, 0, self.max_requests - 1)
        if slot not in self._used_slots:
            raise ValueError(f"slot {slot} is already free")
        self._check_not_capturing("remove_request")
        self._state.integers[slot].zero_()
        if self._active_tables is not None:
            self._active_tables.clear_slot(slot)
            self._active_tables = self._active_tables if self._active_tables.is_in_use() else None
        self._used_slots.remove(slot)
        heapq.heappush(self._free_slots, slot)

    def sample_tokens(
        self,
        logits: Tensor,
        slots: Tensor | Sequence[int],
        *,
        bitmask: Tensor | None = None,
        top_n: int | None = None,
        mode: Mode = "raw",
    ) -> SamplerOutput:
        """Sample one token for each row, record it, and advance that request's position.

        An invalid row (one that holds a NaN or allows no token) gets -1 and finishes its own request.

        Args:
            logits (Tensor): ``[B, V]`` on the sampler's device.
            slots (Tensor or Sequence[int]): ``[B]``, each row's slot, or -1 for a padding row. A slot that is free,
                finished or repeated gets -1 and changes no state. int64 on the device needs no conversion.
            bitmask (Tensor, optional): int32 ``[B, ceil(V / 32)]`` or one row for all, as in :func:`sample`.
                Default: None.
            top_n (int, optional): With 0 or more, also return logprobs, ranks and this many best tokens. Default: None.
            mode (str): The distribution that is scored, as in :func:`sample_with_logprobs`. Default: ``"raw"``.

        Returns:
            SamplerOutput: New tensors, which no later eager call overwrites.

        Raises:
            ValueError: If a shape or device is wrong, or ``slots`` is a list with a free or repeated slot.

        Example:
            >>> sampler = fs.Sampler(vocab_size=3, max_requests=2)
            >>> slot = sampler.add_request(fs.SamplingParams(temperature=0, bad_words_ids=[[1]]))
            >>> output = sampler.sample_tokens(torch.tensor([[0.0, 2.0, 1.0]] * 2), [slot, -1], top_n=1)
            >>> output.tokens, output.ranks
            (tensor([ 2, -1]), tensor([ 2, -1]))
        """
        if is_dynamo_compiling():
            return torch.compiler.disable(self.sample_tokens)(logits, slots, bitmask=bitmask, top_n=top_n, mode=mode)
        if self._watches_capture and torch.cuda.is_current_stream_capturing():
            self._record_capture()
        # Arguments that are already in the backend's form cost only these comparisons.
        device, vocab_size = self.device, self.vocab_size
        if (
            type(logits) is Tensor
            and type(slots) is Tensor
            and logits.dtype in self._steps
            and slots.dtype is torch.int64
            and logits.layout is slots.layout is torch.strided
            and not (logits.requires_grad or logits.is_nested)
            and logits.device == slots.device == device
            and slots.ndim == 1
            and (batch_size := slots.shape[0])
            and logits.shape == (batch_size, vocab_size)
            and slots.is_contiguous()
            and mode in MODES
            and self._active_tables is None
            and (top_n is None or (type(top_n) is int and 0 <= top_n <= vocab_size))
        ):
            if bitmask is not None and not (
                type(bitmask) is Tensor
                and bitmask.dtype is torch.int32
                and bitmask.layout is torch.strided
                and bitmask.device == device
                and bitmask.shape == (batch_size, (vocab_size + 31) // 32)
            ):
                bitmask = check_bitmask(bitmask, logits)
            return tuple.__new__(SamplerOutput, self._steps[logits.dtype](logits, slots, bitmask, mode, top_n))
        return self._convert_and_sample(logits, slots, bitmask, top_n, mode)

    @torch.no_grad()
    def verify_draft(
        self,
        target_logits: Tensor,
        slots: Tensor | Sequence[int],
        draft_tokens: Tensor,
        draft_logits: Tensor | None = None,
        *,
        draft_probs: Tensor | None = None,
        bitmask: Tensor | None = None,
    ) -> VerifiedDraft:
        """:func:`verify_draft` under each request's state. It records the tokens that it returns.

        Args:
            target_logits (Tensor): ``[B, n + 1, V]`` on the sampler's device.
            slots (Tensor or Sequence[int]): ``[B]``, as in :meth:`sample_tokens`.
            draft_tokens (Tensor): ``[B, n]``; a shorter draft is padded with -1.
            draft_logits (Tensor, optional): ``[B, n, V]``, from which the draft was sampled under the request's
                settings. With None, the tokens are those of :meth:`sample_tokens`. Default: None.
            draft_probs (Tensor, optional): In place of ``draft_logits``, as in :func:`verify_draft`. Default: None.
            bitmask (Tensor, optional): int32 ``[B, n + 1, ceil(V / 32)]``. Default: None.

        Returns:
            VerifiedDraft: ``tokens [B, n + 1]``, padded with -1, which end early at a stop token or ``max_tokens``;
            and ``accepted [B]``, one less than their number. A row that :meth:`sample_tokens` would mark is all -1.

        Raises:
            ValueError: If a shape or device is wrong, or ``slots`` is a list with a free or repeated slot.

        Example:
            >>> sampler = fs.Sampler(vocab_size=3, max_requests=1)
            >>> slot = sampler.add_request(fs.SamplingParams(temperature=0, stop_token_ids=[1]))
            >>> sampler.verify_draft(torch.eye(3)[None], [slot], torch.tensor([[0, 1]])).tokens
            tensor([[ 0,  1, -1]])
        """
        draft_tokens = check_draft(target_logits, draft_tokens, draft_logits, draft_probs)
        self._check_logits("target_logits", target_logits)
        slots = self._convert_slots(slots, target_logits)
        bitmask = None if bitmask is None else check_bitmask(bitmask, target_logits)
        if self._watches_capture and torch.cuda.is_current_stream_capturing():
            self._record_capture()
        return verify_and_record(
            self._state, self._active_tables, target_logits, slots, draft_tokens, draft_logits, draft_probs, bitmask
        )

    def _convert_and_sample(self, logits: Tensor, slots: Any, bitmask: Any, top_n: Any, mode: Any) -> SamplerOutput:
        self._check_logits("logits", logits)
        if logits.ndim != 2:
            raise ValueError(f"logits must have shape [B, {self.vocab_size}], got {list(logits.shape)}")
        check_mode(mode)
        top_n = None if top_n is None else check_count("top_n", top_n, 0, self.vocab_size)
        logits = logits.detach() if logits.requires_grad else logits
        slots = self._convert_slots(slots, logits)
        bitmask = None if bitmask is None else check_bitmask(bitmask, logits)
        if not len(slots):
            tokens, logprobs, *top = sample_with_logprobs(logits, top_n=top_n or 0, temperature=0)
            scores: Any = [None] * 4 if top_n is None else [logprobs, tokens.clone(), *top]
            return SamplerOutput(tokens, tokens.bool(), *scores)
        if self._active_tables is not None or (mode == "adjusted" and top_n is not None):
            results: Any = sample_and_record(self._state, self._active_tables, logits, slots, bitmask, mode, top_n)
            return SamplerOutput(*results)
        mode = "raw" if top_n is None else mode
        if logits.dtype not in self._steps:
            self._steps[logits.dtype] = select_backend(logits).bind_sampler(self._state, self.vocab_size)
        return SamplerOutput(*self._steps[logits.dtype](logits, slots, bitmask, mode, top_n))

    def _get_filter_tables(self) -> FilterTables:
        if self._filter_tables is None:
            with torch.inference_mode(False):
                self._filter_tables = FilterTables(self.max_requests, self.device, self._extra_filters)
        return self._filter_tables

    def _record_capture(self) -> None:
        """The graph has only the extra filters that are in use now, so no request with one may be added later."""
        self._was_captured, self._watches_capture = True, False

    def _check_logits(self, name: str, logits: Tensor) -> None:
        vocab_size = check_logits(logits, name)
        check_memory(name, logits)
        if vocab_size != self.vocab_size or logits.device != self.device:
            raise ValueError(
                f"{name} must have the sampler's vocab_size {self.vocab_size} and device {self.device}, "
                f"got {vocab_size} and {logits.device}"
            )

    def _convert_slots(self, slots: Any, logits: Tensor) -> Tensor:
        if not isinstance(slots, Tensor):
            slots = to_id_tensor("slots", slots)
            requested = [slot for slot in slots.tolist() if slot != PADDING]
            if unused := set(requested) - self._used_slots:
                raise ValueError(f"slots must hold slots that are in use, or -1 as padding, got {min(unused)}")
            if len(set(requested)) < len(requested):
                raise ValueError(f"slots must not repeat a slot, got {requested}")
        slots = check_values("slots", slots, logits, torch.int64)
        if slots.shape != logits.shape[:1]:
            raise ValueError(f"slots must have shape [{len(logits)}], one for each row, got {list(slots.shape)}")
        return slots.contiguous()

    def _check_not_capturing(self, name: str) -> None:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{name} cannot be captured in a CUDA graph: call it between replays")
