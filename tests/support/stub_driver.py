"""Two pretended cards behind Triton's real launcher. It needs a process of its own: a driver stays loaded."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch

STREAMS = 0x1000, 0x2000  # the current one of each card


class Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("function", ctypes.c_void_p),
        ("parameters", ctypes.c_int64 * 64),
    )


class Cards:
    """Builds `stub_driver.c` in `folder`, and makes it Triton's driver."""

    def __init__(self, folder):
        library = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True
        )
        library.with_suffix("").symlink_to(library)
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        stub = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self.last = Launch.in_dll(stub, "last")
        self.wanted, self.load_error = (ctypes.c_int.in_dll(stub, name) for name in ("wanted", "load_error"))
        self.current, self.capabilities = 0, [(9, 0), (9, 0)]

        from triton.backends.nvidia.driver import CudaDriver
        from triton.runtime import driver

        torch.cuda.device, torch.cuda.current_device = self._using, lambda: self.current
        torch.cuda.get_device_capability = lambda index: self.capabilities[index]
        active = CudaDriver()
        active.get_current_stream = STREAMS.__getitem__
        driver.set_active(active)

    @contextmanager
    def _using(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before
