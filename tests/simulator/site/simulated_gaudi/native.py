"""Building device.cpp, once per torch release."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch


def build():
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch.__version__}{home}".encode()).hexdigest()[:16]
    library = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "simulated_gaudi", f"{key}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}.so")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        linking = [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, f"-I{home / 'include'}", source, "-o", unfinished, *linking], check=True)
        unfinished.replace(library)
    return str(library)
