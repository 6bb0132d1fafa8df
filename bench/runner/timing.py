"""The timers. A timer runs one round of calls, each on a different input, and returns the seconds per call."""

import functools
import itertools
import math
import statistics
import time

import torch

ROUND_SECONDS = 0.004
MAX_CALL_COUNT = 32  # per round: few enough that CUDA's launch queue never blocks the host


def get_input_count(byte_count, device):
    """Return how many inputs of `byte_count` bytes to rotate: enough to exceed the cache, or one for each call."""
    return min(max(math.ceil(_get_eviction_bytes(device) / byte_count), 2), MAX_CALL_COUNT)


def make_timer(calls, clock, device, call_count):
    if clock == "graph":
        return _make_graph_timer(calls, call_count)
    return functools.partial(_time_eagerly, itertools.cycle(calls), call_count, device, clock)


def choose_counts(calls, device, seconds):
    """Return the calls per round and the number of rounds that take about `seconds` when run eagerly."""
    call_seconds = make_timer(calls, "eager", device, 1)()
    call_count = min(math.ceil(ROUND_SECONDS / call_seconds), MAX_CALL_COUNT)
    return call_count, max(3 if call_seconds < 1 else 1, round(seconds / (call_count * call_seconds)))


def measure_median(time_round, round_count):
    return statistics.median(time_round() for _ in range(round_count))


def measure_bandwidth(device):
    """Return bytes per second: of a large copy on a GPU, counting reads and writes, and of `amax` on the CPU."""
    source = torch.ones(2**26, device=device)
    if device == "cpu":
        return source.nbytes / measure_median(make_timer([source.amax], "eager", device, 1), 15)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / measure_median(make_timer([copy], "graph", device, 8), 50)


def measure_peak_bytes(call, device):
    """Return the peak memory that `call` allocates, in addition to its inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _time_eagerly(call_cycle, call_count, device, clock):
    synchronize = torch.get_device_module(device).synchronize
    if device == "cuda":
        _clear_l2()
    synchronize()
    start = time.perf_counter()
    for call in itertools.islice(call_cycle, call_count):
        call()
    host_end = time.perf_counter()
    synchronize()
    return ((host_end if clock == "host" else time.perf_counter()) - start) / call_count


def _make_graph_timer(calls, call_count):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in itertools.islice(itertools.cycle(calls), call_count):
            call()
    graph.replay()  # the first replay uploads the graph
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def time_replay(keep_alive=calls):  # a graph holds only the addresses of its inputs
        _clear_l2()  # this also keeps the GPU busy while the host launches the graph
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / call_count

    return time_replay


def _get_eviction_bytes(device):
    return 4 * torch.cuda.get_device_properties(device).L2_cache_size if device == "cuda" else 2**27


def _clear_l2():
    # By reading: after a write, the timed calls would have to flush dirty cache lines.
    _get_eviction_buffer().amax()


@functools.cache
def _get_eviction_buffer():
    return torch.zeros(_get_eviction_bytes("cuda") // 4, device="cuda")
