"""Runs Triton's real NVIDIA launcher on our kernels' arguments, against a driver that does nothing.

`python -m tests.support.triton_launcher CALL ...` takes the calls of triton_aot.py, and prints
how many launches reached the driver. It needs a process with no TRITON_INTERPRET and no driver.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.nvidia import driver

from . import triton_aot

# Every other function of the driver returns success.
STUB = """
int launches;
int cuLaunchKernelEx() { return ++launches, 0; }
int cuCtxGetCurrent(long* context) { return *context = 1, 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = which == 10 ? 32 : 200000, 0; }
int cuFuncGetAttribute(int* value, int which) { return *value = which == 0 ? 1024 : 0, 0; }
int cuPointerGetAttribute(long* out, int which, long pointer) { return *out = pointer, 0; }
int cuModuleLoadData(long* module) { return *module = 1, 0; }
int cuModuleGetFunction(long* function) { return *function = 1, 0; }
"""


def install_driver(folder):
    """Returns its count of launches."""
    sources = "".join(path.read_text() for path in Path(driver.__file__).parent.glob("driver.*"))
    others = set(re.findall(r"\bcu[A-Z]\w+", sources)) - set(re.findall(r"\bcu\w+", STUB))
    source = STUB + "".join(f"int {name}() {{ return 0; }}\n" for name in others)
    library = Path(folder, "libcuda.so.1")
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    stub = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    active = driver.CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: 0, lambda device: 0
    active.get_current_target = lambda: triton_aot.TARGETS["sm_90"]
    triton.runtime.driver.set_active(active)
    return ctypes.c_int.in_dll(stub, "launches")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        launches = install_driver(folder)
        for name in sys.argv[1:]:
            launches.value = 0
            triton_aot.CALLS[name]()
            print(f"{name}: {launches.value}")
