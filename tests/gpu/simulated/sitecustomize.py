"""With this folder on PYTHONPATH, every process that imports torch finds two simulated GPUs."""

import ctypes
import sys
from importlib.machinery import PathFinder

from simulated_build import library_path


class _AroundTorch:
    """Loads the device just before torch, and supplies `torch.cuda` just after."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def with_device(module):
            sys.meta_path.remove(self)
            library = ctypes.CDLL(library_path())
            import_torch(module)
            import simulated_cuda

            simulated_cuda.install(library)

        spec.loader.exec_module = with_device
        return spec


sys.meta_path.insert(0, _AroundTorch())
