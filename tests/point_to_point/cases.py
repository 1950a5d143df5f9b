"""What the three ranks run, and the tests are parametrised over."""

import itertools

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
PIPELINES = [
    *itertools.product(("chain", "ring"), FLOATS, (1, 3), ("eager", "function")),
    *itertools.product(("chain", "ring"), ("float16",), (3,), ("tape outside function",)),
]
