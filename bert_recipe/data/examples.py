"""`tf.train.Example` payloads as NumPy arrays, decoded by protobuf and without importing TensorFlow."""

import functools
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
# Message name -> (field name, number, type, whether repeated). The numbers are the wire format's.
_SCHEMA: dict[str, list[tuple[str, int, Any, bool]]] = {
    "Floats": [("value", 1, _Field.TYPE_FLOAT, True)],
    "Integers": [("value", 1, _Field.TYPE_INT64, True)],
    "Feature": [("floats", 2, "Floats", False), ("integers", 3, "Integers", False)],
    "Entry": [("name", 1, _Field.TYPE_STRING, False), ("feature", 2, "Feature", False)],
    "Features": [("entries", 1, "Entry", True)],
    "Example": [("features", 1, "Features", False)],
}


@functools.cache
def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for field, number, kind, repeated in fields:
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            described.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(payload: bytes) -> dict[str, np.ndarray]:
    """The int64 and float32 features of one example. Raises ValueError if `payload` is not one."""
    try:
        example = _example_class().FromString(payload)
    except message.DecodeError:
        raise ValueError("it is not a tf.train.Example") from None
    arrays: dict[str, np.ndarray] = {}
    for entry in example.features.entries:
        if entry.feature.HasField("integers"):
            arrays[entry.name] = np.array(entry.feature.integers.value, np.int64)
        elif entry.feature.HasField("floats"):
            arrays[entry.name] = np.array(entry.feature.floats.value, np.float32)
    return arrays
