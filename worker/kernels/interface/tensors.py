"""The types of the tensors and arrays that kernels take."""

from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# An array on the host.
Ints = NDArray[np.int32]
# Tensors, with the type in which the CPU's kernels take them. On a GPU, weights are in the model's type instead.
Float32s = Annotated[Tensor, torch.float32]
Int32s = Annotated[Tensor, torch.int32]
Int64s = Annotated[Tensor, torch.int64]
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
