"""Recognises a DTensor that is sharded along its classes, and computes its loss with no gather."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._options import class_dim
from .exchange import shard_of


def is_dtensor(value: object) -> bool:
    # By name, because importing torch.distributed.tensor takes a second.
    return isinstance(value, Tensor) and type(value).__name__ == "DTensor"


def _is_whole(value: Any) -> bool:
    return not is_dtensor(value) or all(p.is_replicate() for p in value.placements)


def _whole(value: Any) -> Any:
    return value.full_tensor() if is_dtensor(value) else value


def _class_mesh_dim(input: Any, dim: int | None) -> int | None:
    """The mesh dimension that splits the classes, if it is the only one that splits anything."""
    split = [(i, p) for i, p in enumerate(input.placements) if not p.is_replicate()]
    if len(split) != 1 or type(split[0][1]).__name__ != "Shard":
        return None
    return split[0][0] if split[0][1].dim % input.dim() == class_dim(input.dim(), dim) else None


def is_class_sharded(input: Any, target: Any, weight: Any, dim: int | None) -> bool:
    return (
        is_dtensor(input)
        and isinstance(target, Tensor)
        and not target.is_floating_point()
        and _is_whole(target)
        and _is_whole(weight)
        and _class_mesh_dim(input, dim) is not None
    )


def with_whole_rows(logits: Any, axis: int) -> Tensor:
    """For torch's operations, some of which fail on a DTensor whose classes are split."""
    if not is_dtensor(logits):
        return logits
    from torch.distributed.tensor import Replicate

    kept = [Replicate() if each.is_shard(axis) else each for each in logits.placements]
    return logits.redistribute(placements=kept)


def on_shards(
    function: Callable[..., Any], input: Any, target: Tensor, dim: int | None, **options: Any
) -> Any:
    """Runs a vocabulary-parallel function. Its tensor, or named tuple of them, is replicated."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, mesh_dim = input.device_mesh, _class_mesh_dim(input, dim)
    axis = class_dim(input.dim(), dim)
    size, ranks = input.shape[axis], mesh.size(mesh_dim)
    # Shard splits as torch.chunk does.
    start = min(size, (size + ranks - 1) // ranks * mesh.get_local_rank(mesh_dim))
    found = function(
        input.to_local(),
        _whole(target),
        shard=shard_of(mesh.get_group(mesh_dim), start, size),
        dim=axis,
        **{name: _whole(value) for name, value in options.items()},
    )

    def replicated(tensor: Tensor) -> Tensor:
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)

    return replicated(found) if isinstance(found, Tensor) else type(found)(*map(replicated, found))
