"""Manifests as people write them, and folders that are wrong."""

import os
import pickle
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from hwbench import UsageError
from hwbench.capture.folders import captures_in
from hwbench.capture.manifest_file import read_manifest
from replaying import DOUBLING, X, dump
from support import write

LAUNCH = "launch: {grid: 1, block: [8, 8], arguments: [%s]}"


def refused(folder, cause):
    with pytest.raises(UsageError, match=re.escape(cause)) as raised:
        read_manifest(folder)
    assert "capture.yaml" in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version: 1\n", "", "needs `version:`"),
        (
            "version: 1",
            "version: 2\nnew_key: 1",
            ":1: this hwbench reads captures of version 1, not 2",
        ),
        ("buffers", "bufers", "Did you mean buffers?"),
        ("  y:", "  x:", ":4: duplicate key 'x'"),
        ("  y:", "  my y:", "name a buffer as a parameter"),
        ("  x:", "  x[1]:", "x[0], x[1] and so on"),
        ("role: input", "role: in", "unknown role"),
        ("role: input, ", "", "x needs `role:`"),
        ("float32", "float24", "unknown dtype"),
        ("float32", "float16", "has 96 bytes of data, but float16 [2, 3, 4] takes 48"),
        ("[2, 3, 4]", "[1e6, 1e6]", "takes 4,000,000,000,000"),
        ("[2, 3, 4]", "[1e9, 1e9]", "more than 2^40 elements"),
        ("[2, 3, 4]", "[-1, 4]", "whole number"),
        ("[2, 3, 4]", "2x3x4", "list `shape`"),
        ("x.bin", "z.bin", "z.bin is missing"),
        ("x.bin", ".", "not a regular file"),
        ("x.bin", "../x.bin", "leads outside"),
        ("x.bin", "/x.bin", "leads outside"),
        ("x.bin", '"x\\0"', "not a file's name"),
        (", expected: y.bin", "", "the output y needs `expected:`"),
        ("expected: y.bin", "file: y.bin", "`file:` is not for an output"),
        ("output,", "inplace, file: y.bin,", "both before and after"),
        ("expected: y.bin", "ignore: all", "nothing to compare"),
        ("y.bin", "y.bin, ignore: 3", "{axis: -1, at: 3}"),
        ("y.bin", "y.bin, ignore: {axis: 3, at: 0}", "from -3 to 2"),
        ("y.bin", "y.bin, ignore: {axis: 2, at: 4}", "from -4 to 3"),
        ("y.bin", "y.bin, rtol: -1", "0 or more"),
        ("factor: 2", "factor: 0,5", "write 0,5 as a number"),
        ("factor: 2", "factor: 010", "write 010 as a number"),
        ("factor: 2", "x: 2", "is a buffer's name"),
        ("factor: 2", "factor: !!python/name:os.getcwd ''", "is not allowed"),
        ("factor: 2", "factor: &a [*a]", "an alias contains itself"),
        ("scalars:", "seed: 1\nscalars:", "needs `case:`"),
        ("scalars:", "case: softmax\nscalars:", "does not go with `case:`"),
        (
            "scalars:\n  factor: 2",
            "case: dequantize[gguf=../a.gguf,tensor=w]",
            "cannot name a file",
        ),
        ("scalars:", "op: softmx\nscalars:", "Did you mean softmax?"),
        ("scalars:", LAUNCH % "x, 24" + "\nscalars:", "as in {int32: 24}"),
        ("scalars:", LAUNCH % "z" + "\nscalars:", "unknown buffer 'z'"),
        ("scalars:", LAUNCH % "{uint8: 256}" + "\nscalars:", "not a value of type uint8"),
        ("scalars:", LAUNCH % "{int32: 1.5}" + "\nscalars:", "not a value of type int32"),
        ("scalars:", LAUNCH % "{half: 1e9}" + "\nscalars:", "not a value of type float16"),
        ("buffers:", "buffers: [", "not YAML"),
    ],
)
def test_a_wrong_manifest_names_the_cause(tmp_path, old, new, cause):
    refused(dump(tmp_path, old, new), cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_saved_on_windows(tmp_path, encoding):
    clean = read_manifest(dump(tmp_path))
    clean.path.write_bytes(DOUBLING.replace("\n", "\r\n").encode(encoding))
    assert read_manifest(tmp_path) == clean


def test_scalars_and_launch_arguments(tmp_path):
    typed = "factor: 1e-3\n  a: null\n  b: True\n  c: mean\n  d: '1'\n  e: [2, -4]\n"
    dump(tmp_path, "factor: 2\n", typed, LAUNCH % "x, null, {float: factor}, {uint64: 0xff}")
    manifest = read_manifest(tmp_path)
    assert list(manifest.scalars.values()) == [0.001, None, True, "mean", "1", (2, -4)]
    assert (manifest.launch.grid, manifest.launch.block) == ((1, 1, 1), (8, 8, 1))
    expected = ("x", None, np.float32(1e-3), np.uint64(255))
    assert repr(manifest.launch.arguments) == repr(expected)


def test_links_must_stay_inside(tmp_path):
    folder, outside = dump(tmp_path / "capture", "x.bin", "data/x.bin"), dump(tmp_path / "other")
    (folder / "data").symlink_to(".")
    assert read_manifest(folder).buffers["x"].before.load().tolist() == X.tolist()
    (folder / "data").unlink()
    (folder / "data").symlink_to(outside)
    refused(folder, "a link that leads outside")
    (folder / "capture.yaml").unlink()
    (folder / "capture.yaml").symlink_to(outside / "capture.yaml")
    refused(folder, "a link that leads outside")


def test_a_pipe_is_not_waited_on(tmp_path):
    os.mkfifo(dump(tmp_path, "x.bin", "pipe") / "pipe")
    refused(tmp_path, "not a regular file")


def cut_short(save):
    def write_file(path):
        save(path)
        path.write_bytes(path.read_bytes()[:-4])

    return write_file


@pytest.mark.parametrize(
    ("name", "save", "cause"),
    [
        ("x.npy", lambda path: np.save(path, X.astype(object)), "pickled objects"),
        ("x.npy", lambda path: path.write_bytes(pickle.dumps(X)), "not a whole .npy file"),
        ("x.npy", lambda path: path.write_bytes(b""), "not a whole .npy file"),
        ("x.npy", lambda path: path.write_bytes(b"\x93NUMPY\1\0\2\0(\n"), "not a whole"),
        ("x.npy", lambda path: np.save(path, X.astype("f8")), "holds float64 [2, 3, 4]"),
        ("x.npy", lambda path: np.save(path, X.T), "holds float32 [4, 3, 2]"),
        ("x.npy", cut_short(lambda path: np.save(path, X)), "has 92 bytes"),
        ("x.pt", lambda path: path.write_bytes(b""), "save it as .npy"),
        ("x.safetensors", lambda path: save_file({"z": X}, path), "unknown tensor 'x'"),
        ("x.safetensors", cut_short(lambda path: save_file({"x": X}, path)), "not a whole"),
    ],
)
def test_a_wrong_file_names_the_cause(tmp_path, name, save, cause):
    save(dump(tmp_path, "x.bin", name) / name)
    refused(tmp_path, cause)


def test_finding_the_captures(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        captures_in(tmp_path / "missing")
    write(tmp_path / "manifest.yml", DOUBLING)
    with pytest.raises(UsageError, match=r"is manifest\.yml meant to be it"):
        captures_in(tmp_path)
    folders = [dump(tmp_path / name) for name in "ab"]
    assert captures_in(tmp_path) == folders
    assert captures_in(folders[0]) == captures_in(folders[0] / "capture.yaml") == folders[:1]
