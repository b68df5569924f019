"""Whether the GPU can be used. Importing this does not import torch."""

import threading
from functools import cache

_FIRST_USE = threading.Lock()


def why_no_cuda() -> str:
    """Empty if CUDA works. Any thread may then call `torch.linalg` on it."""
    with _FIRST_USE:
        return _try_cuda()


@cache
def _try_cuda() -> str:
    import torch

    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    try:
        # The first call loads a library, and crashes if two threads make it (pytorch issue 90613).
        torch.linalg.inv(torch.eye(2, device="cuda") * 2).cpu()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"this build of torch cannot run on the GPU ({cause})"
    return ""
