"""Writers of each MAT version that are independent of `kbp_core.matio`."""

import h5py
import numpy as np
from scipy import sparse
from scipy.io import savemat


def save_v73(path, variables):
    def write_value(group, name, value):
        if isinstance(value, dict):
            item, kind = group.create_group(name), "struct"
            for key, entry in value.items():
                write_value(item, key, entry)
        elif sparse.issparse(value):
            item, kind = group.create_group(name), "double"
            item.update(data=value.data, ir=value.indices, jc=value.indptr)
            item.attrs["MATLAB_sparse"] = value.shape[0]
        else:
            data = np.atleast_2d(
                np.frombuffer(value.encode("utf-16-le"), "u2") if isinstance(value, str) else value
            )
            kind = {"float64": "double", "uint16": "char", "object": "cell"}.get(
                data.dtype.name, data.dtype.name
            )
            if kind == "cell":
                references = [write_value(refs, str(next(labels)), entry).ref for entry in data.flat]
                data = np.array(references, h5py.ref_dtype).reshape(data.shape)
            item = group.create_dataset(name, data=data.T if data.size else np.array(data.shape, "u8"))
            if not data.size:
                item.attrs["MATLAB_empty"] = 1
        item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        refs, labels = file.create_group("#refs#"), iter(range(10**6))
        for name, value in variables.items():
            write_value(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


SAVERS = {"v5": savemat, "v7": lambda path, v: savemat(path, v, do_compression=True), "v7.3": save_v73}
