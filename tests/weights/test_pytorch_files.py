"""What torch.save writes loads without PyTorch, and nothing in it runs."""

import collections
import io
import json
import os
import pickle
import sys
import types
import zipfile
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from bert_recipe.errors import UserError
from bert_recipe.model import weights
from tests.weights import toys

each_format = pytest.mark.parametrize("is_archive", [True, False], ids=["zip", "before 1.6"])
STORAGES = {"float32": "FloatStorage", "bfloat16": "BFloat16Storage", "int8": "CharStorage"}


def save(content, is_archive=True):
    """The bytes that torch.save would write. Each tensor lies transposed, after one unused element."""
    torch, utilities, storages = types.ModuleType("torch"), types.ModuleType("torch._utils"), {}
    for module, name in (*((torch, name) for name in STORAGES.values()), (utilities, "_rebuild_tensor_v2")):
        setattr(module, name, type(name, (), {"__module__": module.__name__}))

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            storage = types.SimpleNamespace(values=np.insert(value.ravel("F"), 0, 0))
            strides = (1, len(value))[: value.ndim]
            return utilities._rebuild_tensor_v2, (storage, 1, value.shape, strides, False, {})

        def persistent_id(self, value):
            if not isinstance(value, types.SimpleNamespace):
                return None
            storages[key := str(len(storages))] = values = value.values
            kind = getattr(torch, STORAGES[values.dtype.name])
            return ("storage", kind, key, "cuda:0", values.size, *([] if is_archive else [None]))

    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utilities}):
        Pickler(description := io.BytesIO(), 2).dump(content)
    if not is_archive:
        start = b"".join(pickle.dumps(one, 2) for one in (0x1950A86A20F9469CFC6C, 1001, {}))
        data = b"".join(values.size.to_bytes(8, "little") + values.tobytes() for values in storages.values())
        return start + description.getvalue() + pickle.dumps(list(storages), 2) + data
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", description.getvalue())
        for key, values in storages.items():
            archive.writestr(f"model/data/{key}", values.tobytes())
    return file.getvalue()


@pytest.fixture
def path(tmp_path):
    toys.write_safetensors(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    return tmp_path / "pytorch_model.bin"


def load(source):
    return weights.load_weights(str(source), toys.shapes())


@each_format
@pytest.mark.parametrize("dtype", [np.float32, tf.bfloat16.as_numpy_dtype])
def test_a_folder_with_pytorch_model_bin_alone_loads(path, is_archive, dtype, monkeypatch):
    tensors = collections.OrderedDict((name, v.astype(dtype)) for name, v in toys.their_values().items())
    path.write_bytes(save(tensors, is_archive))
    monkeypatch.setitem(sys.modules, "torch", None)
    expected = {name: value.astype(dtype).astype(np.float32) for name, value in toys.values().items()}
    toys.assert_same(load(path.parent), expected)


def test_shards_and_a_training_scripts_checkpoint_load(path):
    tensors = toys.their_values()
    shards = {name: f"pytorch_model-0000{1 + name.startswith('cls')}-of-00002.bin" for name in tensors}
    for shard in set(shards.values()):
        path.with_name(shard).write_bytes(save({n: v for n, v in tensors.items() if shards[n] == shard}))
    path.with_name("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    path.with_name("last.pt").write_bytes(save({"model": tensors, "epoch": 3}))
    for source in (path.parent, path.with_name("last.pt")):
        toys.assert_same(load(source), toys.values())


@each_format
def test_no_code_in_the_file_runs(path, is_archive):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    path.write_bytes(save(toys.their_values() | {"extra": MakesAFolder()}, is_archive))
    with pytest.raises(UserError, match=r"pytorch_model.bin holds more than weights.*mkdir"):
        load(path.parent)
    assert not path.with_name("ran").exists()


@each_format
def test_a_damaged_or_quantised_file_is_named(path, is_archive):
    whole = save(toys.their_values(), is_archive)
    for content in (whole[:-9], whole[:200], b"", save([1, 2], is_archive)):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"Cannot read .*pytorch_model.bin as PyTorch weights"):
            load(path.parent)
    path.write_bytes(save({n: v.astype(np.int8) for n, v in toys.their_values().items()}, is_archive))
    with pytest.raises(UserError, match="as int8"):
        load(path.parent)


@pytest.mark.torch
@each_format
def test_what_pytorch_itself_writes_loads(path, is_archive):
    import torch

    tensors = torch.nn.Linear(1, 1).state_dict()  # It carries the metadata of a real model's.
    tensors.update({name: torch.from_numpy(value) for name, value in toys.their_values().items()})
    words = tensors["bert.embeddings.word_embeddings.weight"]
    tensors["cls.predictions.decoder.weight"] = torch.nn.Parameter(words)
    tensors["bert.embeddings.position_ids"] = torch.arange(32).expand(1, -1)
    tensors["bert.pooler.dense.weight"] = tensors["bert.pooler.dense.weight"].T.contiguous().T
    torch.save(tensors, path, _use_new_zipfile_serialization=is_archive)
    toys.assert_same(load(path.parent), toys.values())
