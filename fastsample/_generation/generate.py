"""The sampling loops around a user's model, and a temperature schedule for them."""

import math
import numbers
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._api.sample_with_logprobs import Mode, ScoredTokens, check_mode
from .._arguments.extra_filters import FilterOrder
from .._arguments.scalars import check_count
from .._arguments.settings import FloatSetting, IntSetting, OnInvalid, Penalties
from .._request import PADDING
from .loop import LoopBias, LoopBitmask, Step, TokenIds
from .sampling_loop import SamplingLoop

type Schedule = Callable[[int], FloatSetting]


def generate(
    step: Step,
    prompt: Tensor,
    *,
    max_new_tokens: int,
    eos_token_id: TokenIds | None = None,
    pad_token_id: int | None = None,
    min_new_tokens: int = 0,
    num_return_sequences: int = 1,
    temperature: FloatSetting | Schedule = 1.0,
    top_k: IntSetting | None = None,
    top_p: FloatSetting | None = None,
    min_p: FloatSetting | None = None,
    top_n_sigma: FloatSetting | None = None,
    typical_p: FloatSetting | None = None,
    epsilon_cutoff: FloatSetting | None = None,
    eta_cutoff: FloatSetting | None = None,
    xtc_probability: FloatSetting | None = None,
    xtc_threshold: FloatSetting = 0.1,
    filter_order: FilterOrder = "sequential",
    bitmask: LoopBitmask | None = None,
    bias: LoopBias | None = None,
    penalties: Penalties | None = None,
    repetition_penalty: FloatSetting = 1.0,
    presence_penalty: FloatSetting = 0.0,
    frequency_penalty: FloatSetting = 0.0,
    seed: IntSetting | None = None,
    start_position: IntSetting = 0,
    stream_index: IntSetting | None = None,
    generator: torch.Generator | None = None,
    on_invalid: OnInvalid = "raise",
) -> Tensor:
    """Extend each prompt with tokens sampled from a model.

    Per-row settings have one value for each prompt, which its copies share. They are read once, at the first step.

    Args:
        step (Callable): Maps all the tokens so far, int64 ``[rows, length]``, to the last position's logits
            ``[rows, V]``. It runs without gradients.
        prompt (Tensor): int64 or int32 ``[B, L]``.
        max_new_tokens (int): The most tokens to add to a row.
        eos_token_id (int or Sequence[int], optional): The ids that finish a row. Default: None.
        pad_token_id (int, optional): Fills a row after its EOS. Default: the first EOS id.
        min_new_tokens (int): EOS is banned until a row has this many new tokens, unless ``bitmask`` and ``bias``
            allow nothing else. Default: 0.
        num_return_sequences (int): The number of consecutive rows for each prompt. Default: 1.
        temperature (float, Tensor or Callable): As in :func:`sample`, or a function of the step index. Default: 1.0.
        top_k, top_p, min_p (optional): As in :func:`sample`. Default: None.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask, bias (optional): As in :func:`sample`, or a function of the tokens that ``step`` gets, or a list of
            those. Masks intersect and biases add. Default: None.
        penalties (Penalties, optional): The strengths and any earlier history. New tokens are counted too.
            Default: None.
        repetition_penalty, presence_penalty, frequency_penalty (float or Tensor): In place of ``penalties``, as in
            :class:`SamplingParams`: the first applies to ``prompt`` too. Defaults: 1.0, 0.0 and 0.0.
        seed (int or Tensor, optional): One seed, or ``[B]``. Default: None.
        start_position (int or Tensor): The first step's ``position`` under ``seed``. Default: 0.
        stream_index (int or Tensor, optional): Copy c of a prompt gets the stream
            ``stream_index * num_return_sequences + c`` of its seed. Default: None.
        generator (torch.Generator, optional): The source of random numbers without ``seed``. Default: torch's.
        on_invalid (str): ``"raise"``, or ``"mark"`` to fill a row with -1 from the step at which it is invalid.
            Default: ``"raise"``.

    Returns:
        Tensor: int64 ``[B * num_return_sequences, L + new]``; ``new`` is the longest continuation, EOS included.

    Raises:
        ValueError: If an argument or the result of ``step`` is malformed, or an unfinished row is invalid. On CUDA an
            invalid row is a device-side assertion.

    Example:
        >>> next_logits = torch.eye(5).roll(1, 1)  # token t is followed by t + 1
        >>> step = lambda tokens: next_logits[tokens[:, -1]]
        >>> fs.generate(step, torch.tensor([[0], [2]]), max_new_tokens=9, eos_token_id=3, temperature=0)
        tensor([[0, 1, 2, 3],
                [2, 3, 3, 3]])
    """
    loop = SamplingLoop(**locals())
    results = list(loop.iterate_steps(may_look_ahead=True))
    if not results or not loop.can_finish_early:
        return loop.tokens
    tokens = torch.stack([result.tokens for result in results], 1)
    was_finished = torch.stack([result.was_finished for result in results], 1)
    length = int((~was_finished).any(0).sum())
    return torch.cat([loop.tokens[:, : prompt.shape[1]], loop.pad_finished_rows(tokens, was_finished)[:, :length]], 1)


def stream(
    step: Step,
    prompt: Tensor,
    *,
    max_new_tokens: int,
    top_n: int = 0,
    mode: Mode = "raw",
    eos_token_id: TokenIds | None = None,
    pad_token_id: int | None = None,
    min_new_tokens: int = 0,
    num_return_sequences: int = 1,
    temperature: FloatSetting | Schedule = 1.0,
    top_k: IntSetting | None = None,
    top_p: FloatSetting | None = None,
    min_p: FloatSetting | None = None,
    top_n_sigma: FloatSetting | None = None,
    typical_p: FloatSetting | None = None,
    epsilon_cutoff: FloatSetting | None = None,
    eta_cutoff: FloatSetting | None = None,
    xtc_probability: FloatSetting | None = None,
    xtc_threshold: FloatSetting = 0.1,
    filter_order: FilterOrder = "sequential",
    bitmask: LoopBitmask | None = None,
    bias: LoopBias | None = None,
    penalties: Penalties | None = None,
    repetition_penalty: FloatSetting = 1.0,
    presence_penalty: FloatSetting = 0.0,
    frequency_penalty: FloatSetting = 0.0,
    seed: IntSetting | None = None,
    start_position: IntSetting = 0,
    stream_index: IntSetting | None = None,
    generator: torch.Generator | None = None,
    on_invalid: OnInvalid = "raise",
) -> Iterator[ScoredTokens]:
    """Yield the tokens of :func:`generate` one step at a time, with their logprobs.

    The model runs only when the next step is requested, so the caller may stop at any time.

    Args:
        step, prompt, max_new_tokens: As in :func:`generate`.
        top_n (int): The number of best tokens to report at each step. Default: 0.
        mode (str): The distribution that is scored, as in :func:`sample_with_logprobs`. Default: ``"raw"``.
        eos_token_id, pad_token_id, min_new_tokens, num_return_sequences: As in :func:`generate`.
        temperature, top_k, top_p, min_p, bitmask, bias, penalties: As in :func:`generate`.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff: As in :func:`generate`.
        xtc_probability, xtc_threshold, filter_order: As in :func:`generate`.
        repetition_penalty, presence_penalty, frequency_penalty: As in :func:`generate`.
        seed, start_position, stream_index, generator, on_invalid: As in :func:`generate`.

    Returns:
        Iterator[ScoredTokens]: For each step, ``tokens`` and ``logprobs`` ``[rows]``, and ``top_tokens`` and
        ``top_logprobs`` ``[rows, top_n]``. A finished row has its padding with logprob 0, and top tokens of -1 with
        logprob ``-inf``.

    Raises:
        ValueError: As in :func:`generate`. Errors that depend on the logits are raised during iteration.

    Example:
        >>> step = lambda tokens: torch.eye(5).roll(1, 1)[tokens[:, -1]]
        >>> steps = fs.stream(step, torch.tensor([[0]]), max_new_tokens=9, eos_token_id=3, temperature=0)
        >>> [scored.tokens.item() for scored in steps]
        [1, 2, 3]
    """
    check_mode(mode)
    top_n = check_count("top_n", top_n, 0)
    loop = SamplingLoop(**locals())
    return _iterate_scored_tokens(loop)


def reverse_temperature(initial: float = 1.0, alpha: float = 1.1) -> Callable[[int], float]:
    """Return the temperature schedule ``step -> initial * alpha**step``, for :func:`generate` and :func:`stream`.

    Args:
        initial (float): The temperature at step 0. Default: 1.0.
        alpha (float): The factor for each step. Above 1 the temperature rises, and below 1 it falls. Default: 1.1.

    Returns:
        Callable[[int], float]: The schedule. It raises ``ValueError`` at a step where the temperature overflows.

    Raises:
        ValueError: If an argument is not finite and above 0.

    Example:
        >>> schedule = fs.reverse_temperature(0.5, 2.0)
        >>> [schedule(step) for step in range(3)]
        [0.5, 1.0, 2.0]
    """
    for name, value in (("initial", initial), ("alpha", alpha)):
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be finite and above 0, got {value}")

    def compute_temperature(step: int) -> float:
        try:
            temperature = float(initial) * math.pow(alpha, step)
        except OverflowError:
            temperature = math.inf
        if temperature == math.inf:
            raise ValueError(
                f"the temperature {initial} * {alpha}**step overflows at step {step}: lower alpha or max_new_tokens"
            )
        return temperature

    return compute_temperature


def _iterate_scored_tokens(loop: SamplingLoop) -> Iterator[ScoredTokens]:
    for tokens, was_finished, (logprobs, top_tokens, top_logprobs) in loop.iterate_steps(may_look_ahead=False):
        if loop.can_finish_early:
            tokens, logprobs = loop.pad_finished_rows(tokens, was_finished), logprobs.masked_fill(was_finished, 0)
            if top_tokens.shape[1]:
                top_tokens = top_tokens.masked_fill(was_finished.unsqueeze(1), PADDING)
                top_logprobs = top_logprobs.masked_fill(was_finished.unsqueeze(1), -math.inf)
        yield ScoredTokens(tokens, logprobs, top_tokens, top_logprobs)
