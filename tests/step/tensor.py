"""A stand-in for PyTorch's tensors, which are no dependency."""

import types

import numpy as np


class Tensor:
    """Behaves as `torch.Tensor` does: it shares its memory, and NumPy cannot read every one."""

    def __init__(self, values, requires_grad=False, device="cpu"):
        self._values = np.asarray(values)
        self.requires_grad = requires_grad
        self.device = types.SimpleNamespace(type=device)
        self.dtype = f"torch.{self._values.dtype}"
        self.shape = self._values.shape
        self.ndim = self._values.ndim

    def detach(self):
        return Tensor(self._values, device=self.device.type)

    def float(self):
        return Tensor(self._values.astype(np.float32), self.requires_grad, self.device.type)

    def numpy(self):
        if self.requires_grad:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad.")
        if self.device.type != "cpu" or self._values.dtype.kind == "V":
            raise TypeError(f"Can't convert a {self.device.type} tensor of {self.dtype}.")
        return self._values

    def __array__(self, dtype=None):
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __len__(self):
        return len(self._values)
