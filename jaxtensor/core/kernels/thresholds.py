"""Sizes at which algorithms change their structure, so that they must be known while tracing.

They affect speed and memory, never a result beyond rounding. Thresholds inside one operation are in
`cpu` and `gpu`.
"""

from typing import NamedTuple

import jax

# Below this many trailing entries, a stack of small products is slower than one transposed product.
MIN_STACKED_WIDTH = 16
# Up to this rank an expansion is elementwise, so XLA fuses it with its consumer.
MAX_FUSED_RANK = 8
# Up to this size, an unfolding's copy is fused with its consumer.
MAX_FUSED_UNFOLDING_SIZE = 2**16
# Above this size, the maximum and the minimum are faster than the maximum of absolute values.
MAX_SINGLE_REDUCTION_SIZE = 2**15
# Up to this size, elimination in array operations compiles and runs faster than the library's LU.
MAX_ELIMINATION_SIZE = 8
# Up to this size, an exact subspace skips the unscaled Gram matrix, which compiles faster.
MAX_DEFLATION_ONLY_SIZE = 4096
# Below this dimension per vector, `eigh` is faster than block iteration.
MIN_DIMENSION_PER_EIGENVECTOR = 12
# Up to these column counts, one product with a Kronecker matrix beats one product per mode.
MAX_SAMPLE_KRONECKER_COLUMNS, MAX_WEIGHTED_KRONECKER_COLUMNS = 32, 16
# Below this size, a quadratic approximation's kernels cost more than the passes that they save.
MIN_QUADRATIC_APPROXIMATION_SIZE = 2**16
# From this packed size and this dimension per spike, a step on slices costs far less than a pass.
MIN_SLICED_SIZE, MIN_DIMENSION_PER_SLICE = 2**16, 12
# Up to this rank, trying every permutation is faster than the Hungarian algorithm.
MAX_ENUMERATED_RANK = 6
# Up to these sizes, a Gauss-Newton matrix of a CP model is factorised faster than conjugate
# gradients solve it. With a mask, each of their steps reads the tensor.
MAX_GAUSS_NEWTON_SIZE, MAX_MASKED_GAUSS_NEWTON_SIZE = 256, 768
# Up to this size, splitting that matrix by the factors' spans costs more than it saves.
MAX_UNSPLIT_GAUSS_NEWTON_SIZE = 64
# A loop with a lower limit gains too little from finishing its slowest members separately.
MIN_COMPACTED_ITERATIONS = 10
# XLA's CPU backend adopts a host buffer that starts at a multiple of this many bytes.
HOST_BUFFER_ALIGNMENT = 64


class BlockSizes(NamedTuple):
    """The sizes of the blocks in which long loops read data or run refits.

    Attributes
    ----------
    sample_entries
        Entries in a block of regression covariates.
    bootstrap_entries
        Entries of lazy state in a batch of parametric bootstrap refits.
    refit_entries, refit_count
        Tensor entries, and refits, in a batch of resampled fits.
    interval_count, pvalue_count
        Regression coefficients, and t tails, evaluated at once.
    """

    sample_entries: int
    bootstrap_entries: int
    refit_entries: int
    refit_count: int
    interval_count: int
    pvalue_count: int


# A CPU block fits the cache. An accelerator block amortises a kernel launch.
_CPU_BLOCK_SIZES = BlockSizes(2**20, 2**19, 2**22, 32, 1024, 4096)
_ACCELERATOR_BLOCK_SIZES = BlockSizes(2**26, 2**24, 2**26, 256, 4096, 2**18)


def get_block_sizes() -> BlockSizes:
    """Return the block sizes for JAX's default platform."""
    return _CPU_BLOCK_SIZES if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK_SIZES
