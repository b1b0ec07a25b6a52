"""Check that an installed wheel runs fused and, on Linux, on the threads of torch's own OpenMP.

Run it as a script with the Python that has the wheel. cibuildwheel and tools/check_installs.py both do.
"""

import os
import re
import sys
from pathlib import Path

import torch

import attnkern

THREADS = 3


def threads() -> set[str]:
    return set(os.listdir("/proc/self/task")) if sys.platform == "linux" else set()


def main() -> None:
    torch.set_num_threads(1)
    query, key, value = torch.randn(3, 2, 8, 256, 64)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value)

    torch.set_num_threads(THREADS)
    before = threads()
    output = attnkern.attention(query, key, value, backend="cpu")  # raises if the extension is missing
    pool = threads() - before
    torch.testing.assert_close(output, expected)
    if sys.platform != "linux":
        print("the kernel ran on threads of its own")
        return

    # OpenMP's threads outlive a call, so torch finds those that the kernel started, and starts no more.
    if len(pool) != THREADS - 1:
        sys.exit(f"the kernel left {len(pool)} threads waiting, where OpenMP would leave {THREADS - 1}")
    torch.ones(1 << 22).exp()
    if more := threads() - before - pool:
        sys.exit(f"torch started {len(more)} threads beside the kernel's, so they do not share a pool")
    runtimes = set(re.findall(r"/.*/lib[gi]?omp[^/\n]*$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    if len(runtimes) != 1 or not min(runtimes).startswith(str(Path(torch.__file__).resolve().parent)):
        sys.exit(f"only torch's OpenMP should be loaded, but the process has {', '.join(sorted(runtimes))}")
    print(f"the kernel shared the threads of torch's {Path(min(runtimes)).name}, the only OpenMP loaded")


if __name__ == "__main__":
    main()
