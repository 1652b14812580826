"""Finding the GPUs, or saying why there are none."""

from typing import TYPE_CHECKING, Any

from hpc_tensor.errors import InputError

if TYPE_CHECKING:
    from hpc_tensor.kernels.cuda.backend import CudaBackend

_INSTALL = (
    "Install one extra: pip install 'hpc-tensor[cuda]' for CUDA 12 or 'hpc-tensor[cuda13]' for CUDA 13. "
    "Or use --device cpu."
)


def _cause(error: Exception) -> str:
    """Return the line that says most. CuPy's reports of a failed import run to a page."""
    return (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _cupy() -> Any:
    """Return CuPy, if it sees a GPU."""
    try:
        import cupy
    except ImportError as error:
        raise InputError(f"--device cuda needs CuPy, which cannot be imported: {_cause(error)}. {_INSTALL}") from None
    try:
        cause = None if cupy.cuda.runtime.getDeviceCount() else "none is visible"
    except RuntimeError as error:
        cause = _cause(error)
    if cause:
        raise InputError(
            f"--device cuda found no GPU: {cause}. Check the driver with nvidia-smi, CUDA_VISIBLE_DEVICES and "
            "the job's --gpus, or use --device cpu."
        )
    return cupy


def describe_gpus() -> list[str]:
    """Return a line for each GPU that this process may use."""
    runtime = _cupy().cuda.runtime
    return [
        f"cuda:{number} {gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, {gpu['totalGlobalMem'] / 1e9:.0f} GB"
        for number, gpu in enumerate(map(runtime.getDeviceProperties, range(runtime.getDeviceCount())))
    ]


def open_gpu(number: int | None, half: bool = False) -> "CudaBackend":
    """Return the backend of a visible GPU, counting round them, or for None that of CuPy's current one."""
    cupy = _cupy()
    from hpc_tensor.kernels.cuda.backend import CudaBackend

    try:
        device = cupy.cuda.Device(None if number is None else number % cupy.cuda.runtime.getDeviceCount())
        with device:  # CuPy loads NVRTC, cuBLAS and cuSOLVER only when it first needs each
            (cupy.linalg.inv(cupy.eye(2) + 1) @ cupy.eye(2)).get()
    except cupy.cuda.memory.OutOfMemoryError:
        raise InputError("--device cuda: the GPU has no memory free. See with nvidia-smi what holds it.") from None
    except Exception as error:  # of many unrelated classes
        raise InputError(f"--device cuda: a test on the GPU failed: {_cause(error)}. {_INSTALL}") from None
    if half and int(device.compute_capability) < 75:
        raise InputError("--dtype float16 needs a GPU of compute capability 7.5 or more. Use --dtype float32.")
    return CudaBackend(device, half)
