"""Compiles one shard of the variants that `warmup` asks for, without a GPU, and prints a JSON report on each.

python -m tests.support.compile_variants ARCH[,ARCH] DTYPE all|each|small SHARD_INDEX SHARD_COUNT
"""

import json
import sys

import torch

import fastsample as fs
from fastsample._triton.runtime import launch

from . import compiler

VOCAB_SIZES = 256, 128_256
OTHER_VOCAB_SIZES = 16, 4_096, 8_192, 32_000  # the other block sizes that are furthest from those
SMALL_KERNELS = "reduce_chunks_kernel", "sample_short_rows_kernel", "normalize_short_rows_kernel"


def get_constants(variant):
    return dict(zip(variant.kernel.arg_names[::-1], variant.constants[::-1], strict=False))


def format_variant(variant):
    spec, dtype, adjustment_kind = variant.type_key
    return f"{variant.kernel.__name__} {dtype} {adjustment_kind=} {get_constants(variant)} {spec.max_registers=}"


def list_variants(arch, dtype, selection):
    """The distinct variants, each with its `DeferredKernel`, in an order that every shard agrees on."""
    compiler.install_fake_driver(arch)
    with compiler.patch_compiler():
        for vocab_size in VOCAB_SIZES + OTHER_VOCAB_SIZES * (selection == "all"):
            fs.warmup(vocab_size, dtype, "cpu", ["sample", "softmax"] if selection == "small" else "all")

    def get_sort_key(item):
        """The logits' dtype, aligned rows and the adjustments that take the most registers come first."""
        variant, deferred = item
        constants, (_, logits_dtype, adjustment_kind) = get_constants(variant), variant.type_key
        is_unaligned = not constants.get("ALIGNED", True)
        signature = str(deferred.source.signature)
        return logits_dtype is not dtype, is_unaligned, -adjustment_kind, format_variant(variant), signature

    selected = {}
    for variant, deferred in sorted(launch._compiled.items(), key=get_sort_key):
        name, constants = variant.kernel.__name__, get_constants(variant)
        if selection != "small" or name in SMALL_KERNELS:
            # These two constants each select a different algorithm.
            key = deferred if selection == "all" else (name, constants.get("VARIANT"), constants.get("SOURCE"))
            selected.setdefault(key, (variant, deferred))
    return list(selected.values())


def describe_kernel(arch, variant, kernel):
    description = {
        "name": format_variant(variant),
        "arch": arch,
        "constants": get_constants(variant),
        "itemsize": variant.type_key[1].itemsize,
        "thread_count": variant.warp_count * (32 if arch.isdigit() else 64),
        "shared_bytes": kernel.metadata.shared,
    }
    if not arch.isdigit():
        return description
    return (description | compiler.read_resource_usage(kernel)) | {
        "wide_load_count": compiler.count_wide_loads(kernel),
        "validates_rows": "raise_on_invalid" in variant.kernel.arg_names,
        "has_assertions": "__assertfail" in kernel.asm["ptx"],
        "waits_for_inputs": "griddepcontrol.wait" in kernel.asm["ptx"],
        "is_dependent_launch": kernel.metadata.launch_pdl,
    }


def main(archs, dtype, selection, shard_index, shard_count):
    report = {"selected": [], "compiled": []}
    for arch in archs.split(","):
        variants = list_variants(arch, getattr(torch, dtype), selection)
        report["selected"] += [variant.kernel.__name__ for variant, _ in variants]
        for variant, deferred in variants[int(shard_index) :: int(shard_count)]:
            report["compiled"].append(describe_kernel(arch, variant, deferred.compile_source()))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
