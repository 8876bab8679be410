"""Loading of users' NumPy files, with unpickling disabled."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from vpeg_dist.utils.errors import VpegError, require


def load_array(path: Path, array_name: str) -> np.ndarray:
    """Return the array in the .npy or .npz file at `path`.

    From a .npz file, return the array named `array_name`, or else the file's only array.
    """
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content as arrays:
            require(
                array_name in arrays or len(arrays) == 1,
                f"it has the arrays {arrays.files}; expected one array, or one named "
                f"'{array_name}'",
            )
            return np.asarray(arrays[array_name if array_name in arrays else arrays.files[0]])
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = error if isinstance(error, VpegError) else "it is not a numeric .npy or .npz file"
        raise VpegError(f"{path} cannot be read: {cause}.") from None
