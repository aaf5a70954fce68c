"""Run as a script in an empty folder: input past each limit, with little memory to spare."""

import io
import itertools
import json
import resource
import struct
import zipfile
from pathlib import Path

import dimod
import numpy as np
import pytest

import stoqjax as sx
import stoqjax.dwave

SPARE = 200 << 20


def saved(content, size=None):
    """With `size`, the rest of the file is a hole that takes no space."""
    with open("file", "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
        file.truncate(size)
    return "file"


def npy(shape, kind="|i1"):
    file = io.BytesIO()
    header = {"descr": kind, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def archive(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
    return file.getvalue()


def bqm(shape):
    header = {"shape": shape, "dtype": "float64", "itype": "int32", "ntype": "int32"}
    text = json.dumps(header | {"vartype": "SPIN", "variables": False}).encode()
    return b"DIMODBQM\2\0" + struct.pack("<I", len(text)) + text + bytes(64)


def pauli(letters):
    return "1 [" + " ".join(f"{letter}{site}" for site, letter in enumerate(letters)) + "]\n"


pages = int(Path("/proc/self/statm").read_text().split()[0])
cap = pages * resource.getpagesize() + SPARE
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

samples, model = sx.io.read_samples, sx.io.read_model
manifest = json.dumps({"format": "stoqjax", "version": 1, "value": {"array": 0}})
shots = dimod.SampleSet.from_samples([[0, 1]], "BINARY", 0).to_serializable()
banner, literals = "%%MatrixMarket matrix", " ".join(map(str, range(1, 21)))
for read, content, size, message in [
    (samples, "0,1,1\n", 2**31 + 1, "2,048 MiB"),
    (samples, "0,1,1\n", 2**30, "a line is past"),
    (samples, "\n" * 2**18, None, "before the rows"),
    (samples, "state,count\n01,536870913", None, "1,073,741,824 bits"),
    (samples, "state,count\n01,1e300", None, "bits"),
    (samples, '{"01": 1' + "0" * 30 + "}", None, "bits"),
    (samples, '{"01": 1}', 2**27 + 1, "128 MiB"),
    (samples, json.dumps(shots | {"num_variables": 2**40}), None, "bits"),
    (samples, npy((2**15, 2**15 + 1)), 2**30 + 2**20, "1,024 MiB"),
    (samples, npy((2**40, 0)), None, "1,024 MiB"),
    (samples, archive({"a.npy": npy((2**14, 2**14), "<f8")}), None, "1,024 MiB"),
    (model, "MARKOV\n", 2**27 + 1, "128 MiB"),
    (model, "MARKOV 1 2 1 21", None, "limit of 20"),
    (model, "16777217 0", None, "16,777,216"),
    (model, "p edge 16777217 0", None, "16,777,216"),
    (model, f"{banner} array real general\n16777217 16777217", None, "16,777,216"),
    (model, f"p cnf 21 1\n{literals} 21 0", None, "limit of 20"),
    (model, "p cnf 20 65\n" + f"{literals} 0\n" * 65, None, "67,108,864 entries"),
    (model, pauli("Z" * 11), None, "limit is 10"),
    (model, "".join(map(pauli, itertools.product("XZ", repeat=10))), None, "matrix entries"),
    (model, bqm([2**28 + 1, 0]), None, "268,435,456"),
    (model, bqm([1, 0]), 2**30 + 1, "1,024 MiB"),
]:
    with pytest.raises(sx.TooLarge, match=message):
        read(saved(content, size))

# Claims that are within the limits, but that the file is too short to keep.
for read, content in [
    (samples, npy((2**15, 2**15))),
    (samples, b"\x93NUMPY\2\0\xff\xff\xff\xff"),
    (samples, archive({"a.npy": npy((2**15, 2**15))})),
    (model, bqm([2**28, 0])),
    (model, bqm([1, 2**40])),
    (model, b"DIMODBQM\2\0\xff\xff\xff\xff"),
    (model, f"{banner} array real general\n16777216 16777216\n1"),
    (model, f"{banner} coordinate real general\n9 9 999999999999\n1 2 1"),
    (model, "MARKOV 268435456 2 2"),
    (model, "MARKOV 1 2 999999999999 1 0"),
    (model, "16777216 999999999999\n1 2 1"),
    (model, archive({"manifest.json": manifest, "0.npy": npy((1,)) + b"\0"})),
    (model, archive({"manifest.json": manifest, "0.npy": npy((2**32,))}, zipfile.ZIP_STORED)),
]:
    with pytest.raises(sx.InvalidInput):
        read(saved(content))

with pytest.raises(sx.TooLarge, match="268,435,456"):
    sx.io.read_paulis(saved("1 [X0]"), n_sites=2**28 + 1)
with pytest.raises(sx.TooLarge, match="limit is 10"):
    sx.io.from_qiskit([("Z" * 40, 1.0)])
