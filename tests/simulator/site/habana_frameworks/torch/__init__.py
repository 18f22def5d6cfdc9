"""A stand-in for Intel's bridge, on the simulated card. Importing it registers the device for the whole process."""

import torch
from simulated_gaudi import autocast, dispatch, fp8, native, settings  # noqa: F401  (fp8 registers its operators)
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import _patches, core, hpu

__all__ = ["core", "hpu"]

settings.is_lazy()  # The mode is fixed from here on.
torch.ops.load_library(native.build())
_setup_privateuseone_for_python_backend("hpu", hpu)
dispatch.install()
autocast.install()
_patches.install()
