"""Pins host memory where it lies. torch's own pinned allocator would round its size up to a power of two."""

from concurrent.futures import ThreadPoolExecutor

import torch


def pin(address: int, size: int, device: torch.device) -> str | None:
    """Returns the driver's reason if it refuses. The memory is then as usable as before."""

    def register() -> str | None:
        torch.cuda.set_device(device)
        runtime = torch.cuda.cudart()
        result = runtime.cudaHostRegister(address, size, 0)
        return None if result == runtime.cudaError.success else str(runtime.cudaGetErrorString(result))

    # CUDA keeps a refusal as the thread's last error, which torch would raise at that thread's next kernel.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(register).result()
