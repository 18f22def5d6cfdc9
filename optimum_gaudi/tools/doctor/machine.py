"""Versions, device, mode and kernels."""

import os
import platform
from importlib.metadata import version

from ...backends import Backend, KernelOptions
from ...execution.plan import ExecutionPlan
from ...models.attention import FUSED_SDPA, default_attention
from ...version import __version__

_VARIABLES = ("PT_", "HABANA_VISIBLE", "USE_FLASH_ATTENTION", "FLASH_ATTENTION_")


def describe_machine(backend: Backend) -> dict[str, dict[str, str]]:
    options, attention = KernelOptions.from_environment(), default_attention()
    packages = {name: version(name) for name in ("torch", "transformers", "accelerate")}
    return {
        "versions": {"optimum-gaudi": __version__, "python": platform.python_version()}
        | packages
        | backend.monitor.versions(),
        "device": {
            "name": backend.name,
            "execution": ExecutionPlan.best_for(backend).describe(),
            "precision": "bfloat16" if backend.has_native_bf16() else "float32",
            "system": platform.platform(),
        },
        "kernels": {
            "attention": backend.kernels.describe_attention(options) if attention == FUSED_SDPA else "torch SDPA",
            "CTC loss": backend.kernels.describe_ctc(options),
            "optimizer": "FusedAdamW" if backend.kernels.fused_adamw else "torch",
            "clipping": "FusedClipNorm" if backend.kernels.fused_clip_norm else "torch",
        },
        "variables": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)},
    }
