"""What CUDA refuses and a CPU allows."""

import torch

from stand_in_gpu.state import is_on_gpu, refuse, tensors_among

INDEXING = {"index", "index_put", "_index_put_impl"}
_CROSSING = {"copy", "_foreach_copy", "is_same_size"}
# Besides the pointwise operations, these take a number that lies on the host.
_TAKING_HOST_NUMBERS = {"fill", "index_fill", "masked_fill", "rsub", "floor_divide", "where"}
_TAKING_HOST_NUMBERS |= {"_foreach_add", "_foreach_mul", "_foreach_div", *INDEXING}
_FLOATS_ONLY = {"addmm", "addmv", "baddbmm", "bmm", "convolution", "dot", "mm", "mv"}
# From the documentation of `torch.use_deterministic_algorithms`.
_NO_DETERMINISTIC_BACKWARD = {
    "avg_pool3d",
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool3d",
    "adaptive_max_pool2d",
    "_ctc_loss",
    *(f"fractional_max_pool{n}d" for n in (2, 3)),
    *(f"grid_sampler_{n}d" for n in (2, 3)),
    *(f"reflection_pad{n}d" for n in (1, 2, 3)),
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
}


def check(operation, name, args, given, written):
    """For an operation that has at least one tensor on the GPU."""
    if name in INDEXING:  # The indices may be on the host, but not the indexed tensor.
        given, written = tensors_among([args[0], *args[2:]]), [args[0]]
    if name not in _CROSSING:
        _require_one_device(operation, name, given, written)
    if name in _FLOATS_ONLY and not (given[0].is_floating_point() or given[0].is_complex()):
        refuse(f"\"{name}_cuda\" not implemented for '{given[0].dtype}'")
    if name == "_foreach_copy" and _corrupts_a_foreach_copy(*args[:2]):
        refuse("_foreach_copy_ from one dtype into several writes garbage in some versions")
    is_strict = torch.are_deterministic_algorithms_enabled()
    if is_strict and not torch.is_deterministic_algorithms_warn_only_enabled():  # noqa: SIM102
        if _has_no_deterministic_form(name, args, given):
            raise RuntimeError(
                f"{name}_cuda does not have a deterministic implementation, but you set "
                "'torch.use_deterministic_algorithms(True)'."
            )


def _require_one_device(operation, name, given, written):
    for tensor in given:
        if is_on_gpu(tensor):
            continue
        takes_numbers = torch.Tag.pointwise in operation.tags or name in _TAKING_HOST_NUMBERS
        if tensor.ndim or not takes_numbers or any(tensor is each for each in written):
            refuse(f"Expected all tensors to be on the same device, but {operation} has two")


def _corrupts_a_foreach_copy(targets, sources):
    """torch's fast route for it looks only at the first target's dtype."""
    if not all(map(is_on_gpu, [*targets, *sources])):
        return False
    if any(a.stride() != b.stride() for a, b in zip(targets, sources, strict=True)):
        return False
    return len({t.dtype for t in targets}) > 1 and len({t.dtype for t in sources}) == 1


def _has_no_deterministic_form(name, args, given):
    match name:
        case "histc" | "put" | "max_unpool2d" | "max_unpool3d":
            return True
        case "median" | "nanmedian":
            return len(args) > 1  # Along an axis, it also gives indices.
        case "bincount":
            return len(given) > 1  # With weights.
        case "nll_loss2d_forward":
            return args[3] != 0  # With a reduction.
        case "scatter_reduce":
            return args[4] == "prod"
    return name.endswith("_backward") and name[: -len("_backward")] in _NO_DETERMINISTIC_BACKWARD


def makes_the_host_wait(operation, name, args, given):
    """Whether the host needs a value, a shape that depends on values, or a blocking copy."""
    if name in INDEXING:
        indices = tensors_among(args[1])
        return any(index.dtype == torch.bool or not is_on_gpu(index) for index in indices)
    if name in ("copy", "_foreach_copy"):
        is_blocking = len(args) < 3 or not args[2]
        return is_blocking and not all(map(is_on_gpu, given))
    tags = operation.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
