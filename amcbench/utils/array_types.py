"""Type aliases for NumPy arrays, by dtype."""

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.integer]
FloatArray = NDArray[np.floating]
ComplexArray = NDArray[np.complexfloating]
Float32Array = NDArray[np.float32]
