"""A second device without hardware: `fake:0` to `fake:3`, in host memory, through torch's PrivateUse1 key.

Its tensors are plain tensors with real values and addresses. As on CUDA, an operation on two devices raises, and
torch's optimizers choose foreach. Importing this makes it the process's accelerator for good.

It needs `g++`, and a CUDA build of torch, from which it learns which operators CUDA batches. It needs no GPU.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import types
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from optfactory.optim._kernels import cpu, cuda, fused
from optfactory.optim._kernels.table import Table


def _compiled():
    """The library is kept in the virtual environment, under a name that changes with its source and with torch."""
    here, torch_folder = Path(__file__).parent, Path(torch.__file__).parent
    source = b"".join(path.read_bytes() for path in sorted([*here.glob("*.h"), *here.glob("*.cpp")]))
    library = Path(sys.prefix, f"fake_device_{torch.__version__}_{hashlib.sha1(source).hexdigest()[:12]}.so")
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")
        compile_ = [
            "g++",
            "-std=c++20",
            "-shared",
            "-fPIC",
            f"-I{torch_folder}/include",
            here / "library.cpp",
        ]
        link = [f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch_folder}/lib"]
        subprocess.run([*compile_, *link, "-o", unfinished], check=True)
        unfinished.replace(library)
    return ctypes.CDLL(str(library))


assert torch.version.cuda, "The second device needs a CUDA build of torch. `make test-device` installs one."
_library = _compiled()
_library.take_count_lines.restype = ctypes.c_char_p
_library.get_bytes_in_use.restype = _library.take_peak_bytes.restype = ctypes.c_long

on_host = torch.ops.fake_device.on_host
"""The same memory as a CPU tensor. This is not counted."""


class _Idle:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass

    def query(self):
        return True

    def record_event(self, event=None):
        return event or _Idle()

    wait_stream = wait_event = record = wait = synchronize = __init__


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None:
        _library.set_index(index)


@contextlib.contextmanager
def _on_device(device):
    was = _library.get_index()
    _set_device(device)
    try:
        yield
    finally:
        _library.set_index(was)


def _register_module():
    """`torch.fake`, with what torch calls of a module like `torch.cuda`."""
    module, stream = types.ModuleType("torch.fake"), _Idle()
    idle = ("manual_seed", "manual_seed_all", "set_rng_state", "synchronize", "empty_cache")
    vars(module).update(
        dict.fromkeys(idle, lambda *args, **kwargs: None),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), lambda: True),
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 4,
        current_device=lambda: _library.get_index(),
        set_device=_set_device,
        device=_on_device,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=_Idle,
        Event=_Idle,
        current_stream=lambda device=None: stream,
        stream=lambda stream: contextlib.nullcontext(),
    )
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.utils.rename_privateuse1_backend("fake")
    torch._register_device_module("fake", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dist.Backend.backend_capability["gloo"].append("fake")


def _take_over_operators():
    """Without this, a foreach operator would fall apart into one launch for each tensor."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, name = full_name.split("::")
        if namespace == "c10d" and has_kernel(full_name, "PrivateUse1") and "barrier" not in name:
            _library.take_over_collective(name.encode())
        elif name.startswith("_foreach_") and has_kernel(full_name, "CUDA"):
            _library.take_over_operator(name.encode())


def _can_share_data(one, other):
    """Lets `param.data = ...` change the device, as `Module.to` does with CUDA."""
    return (type(one.data) is torch.Tensor) == (type(other.data) is torch.Tensor)


_register_module()
_take_over_operators()
_overrides = torch.library.Library("aten", "IMPL")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _overrides.impl("_has_compatible_shallow_copy_type", _can_share_data, _key)


class _CpuKernelAsTriton:
    """Takes the place of the compiled Triton kernel, so that all around it is the code that runs on CUDA."""

    def __init__(self, key, measures):
        self._run = cpu.build(key, measures)

    def __getitem__(self, grid):
        def launch(fields, coefficients, sums, rows, variant, **options):
            _library.count_one(b"launch triton")
            found = self._run(Table(on_host(fields).numpy(), on_host(coefficients).numpy(), grid[0]))
            on_host(sums).copy_(torch.from_numpy(found))

        return launch


cuda.kernel = lambda key, measures: (_CpuKernelAsTriton(key, measures), "")


def use_triton(is_installed=True):
    """Choose whether the device has a fused kernel."""
    fused.COMPILERS.pop("fake", None)
    if is_installed:
        fused.COMPILERS["fake"] = cuda.__name__


@contextlib.contextmanager
def counted():
    """Yield a Counter that is filled at the end.

    It has "launch", "sync", "collective" and "cpu_collective", each also by name as in "launch mul", "bytes" for
    the most memory that the device held beyond what it had at the start, and "bytes kept" for that at the end.
    """
    counts, at_start = Counter(), _library.get_bytes_in_use()
    _library.take_count_lines()
    _library.take_peak_bytes()
    try:
        yield counts
    finally:
        counts["bytes"] = _library.take_peak_bytes() - at_start
        counts["bytes kept"] = _library.get_bytes_in_use() - at_start
        for line in _library.take_count_lines().decode().splitlines():
            name, number = line.split("=")
            counts[name] += int(number)
            counts[name.split()[0]] += int(number)


def device_of_rank(set_device=True):
    """From now on, a collective on any other device raises."""
    _library.set_index_of_rank(dist.get_rank())
    _set_device(dist.get_rank() if set_device else 0)
    return torch.device("fake", dist.get_rank())
