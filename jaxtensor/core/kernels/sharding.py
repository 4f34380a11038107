"""What kernels need to know about arrays that are split over devices."""

from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec


def may_be_sharded(array: Array) -> bool:
    """Whether an array is split over a mesh. Under jit, Auto axes do not tell, so they count."""
    if isinstance(array, jax.core.Tracer):
        traced = jax.typeof(array).sharding
        return any(traced.spec) or any(traced.mesh.shape[a] > 1 for a in traced.mesh.auto_axes)
    sharding = getattr(array, "sharding", None)
    return isinstance(sharding, jax.NamedSharding) and any(sharding.spec)


def replicate_results(results: Any) -> Any:
    """Give every device the whole of a small result."""
    # On every platform, the partitioner would otherwise gather a product's large operand.
    return lax.with_sharding_constraint(lax.optimization_barrier(results), PartitionSpec())
