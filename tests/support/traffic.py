"""Memory traffic of the launches that `interpreter.record_launches` has recorded."""

import pytest
import torch

needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="only Triton's interpreter counts bytes")


def count_reads(launches, tensor):
    """How many times the launches read `tensor`. It fails below 1, since they must then have read a copy."""
    read_count = sum(launch.read.get(tensor.untyped_storage().data_ptr(), 0) for launch in launches) / tensor.nbytes
    assert read_count >= 1, f"the kernels read the tensor {read_count:.2f} times, so it was copied"
    return read_count


def count_bytes(launches):
    """All bytes read and written."""
    return sum(sum(launch.read.values()) + sum(launch.written.values()) for launch in launches)


def measure_traffic(launches, tensor):
    """All bytes read and written, as a multiple of those of `tensor`, which must have been read in place."""
    count_reads(launches, tensor)
    return count_bytes(launches) / tensor.nbytes


def measure_largest_temporary(launches, tensor):
    """The largest other argument of any launch, as a multiple of the bytes of `tensor`."""
    address = tensor.untyped_storage().data_ptr()
    arguments = (argument for launch in launches for argument in launch.tensors)
    return max(other.nbytes for other in arguments if other.untyped_storage().data_ptr() != address) / tensor.nbytes
