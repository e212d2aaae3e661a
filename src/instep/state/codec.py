"""Nested containers of tensors and plain values as one safetensors file, without pickle.

The entry "tree" holds the structure as JSON. In it a list `[kind, ...]` stands for a container or a
tensor, and each tensor's bytes are an entry of their own. Type, shape and stride order all survive:
elementwise kernels round differently when the strides differ.
"""

import json
from collections import Counter
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from instep.compute.buffers import raw_bytes

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


class UnstorableError(TypeError):
    """A value that only pickle could store."""


def dumps(value: Any) -> bytes:
    entries: dict[str, Tensor] = {}
    storages: set[int] = set()

    def dense(tensor: Tensor) -> list[Any]:
        name, data = str(len(entries)), raw_bytes(tensor).cpu()
        storage = data.untyped_storage()
        # safetensors takes only entries that each fill a storage of their own.
        if storage.data_ptr() in storages or storage.nbytes() != data.nbytes:
            data = data.clone()
        storages.add(data.untyped_storage().data_ptr())
        entries[name] = data
        strides = torch.empty_like(tensor, device="meta").stride()
        return ["tensor", name, str(tensor.dtype).removeprefix("torch."), tensor.shape, strides]

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufc":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return [kind, dense(torch.from_numpy(np.array(value)))]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor) and value.is_sparse:
            value = value.detach().coalesce()
            return ["sparse", dense(value.indices()), dense(value.values()), value.shape]
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return dense(value)
        if isinstance(value, dict):
            kind = "counter" if isinstance(value, Counter) else "dict"
            return [kind, *([encode(key), encode(item)] for key, item in value.items())]
        for kind, container in _SEQUENCES.items():
            if type(value) is container or (container is tuple and isinstance(value, torch.Size)):
                return [kind, *(encode(item) for item in value)]
        raise UnstorableError(f"a {type(value).__name__} cannot be stored without pickle")

    tree = json.dumps(encode(value)).encode()
    entries["tree"] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    return safetensors.torch.save(entries)


def loads(data: bytes, device: torch.device | str = "cpu") -> Any:
    entries = safetensors.torch.load(data)

    def decode(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *rest = node
        if kind == "tensor":
            name, dtype, shape, strides = rest
            tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device)
            if tensor.numel():
                tensor.copy_(entries.pop(name).view(tensor.dtype).reshape(shape))
            return tensor
        if kind == "sparse":
            indices, values = decode(rest[0]), decode(rest[1])
            return torch.sparse_coo_tensor(
                indices, values, rest[2], is_coalesced=True, check_invariants=True
            )
        if kind in ("array", "scalar"):
            array = decode(rest[0]).cpu().numpy()
            return array if kind == "array" else array[()]
        if kind in ("dict", "counter"):
            items = {decode(key): decode(item) for key, item in rest}
            return Counter(items) if kind == "counter" else items
        return _SEQUENCES[kind](map(decode, rest))

    return decode(json.loads(entries["tree"].numpy().tobytes()))
