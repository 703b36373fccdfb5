"""Imitates the enums of TE's compiled extension.

Their members change from release to release, and TE asserts at import that its Python copies list exactly the same
ones. So a member comes into being when TE first asks for it.
"""

import re
from typing import Any

import torch

_ENUM_NAME = re.compile(r"NVTE\w+|FP8[FB]wdTensors|[A-Z]\w*(Type|Format)")

# TE also passes these as bare numbers, so they have the values of its C header.
_FIXED = {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6, "NVTE_No_Backend": -1}
_TORCH_DTYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16}


class _OpenEnum(type):
    """The metaclass of an enum that creates each member on first access."""

    __members__: dict[str, Any]

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or name.islower():
            raise AttributeError(name)
        if name not in cls.__members__:
            member = cls.__members__[name] = cls(_FIXED.get(name, 100 + len(cls.__members__)))
            member.name, member.value = name, int(member)
        return cls.__members__[name]


def is_enum_name(name: str) -> bool:
    """Tells whether a name in TE's extension is that of an enum, going by its spelling."""
    return _ENUM_NAME.fullmatch(name) is not None


def open_enum(module: str, name: str) -> type:
    """Creates an enum class that accepts any member name."""
    return _OpenEnum(name, (int,), {"__members__": {}, "__module__": module})


def torch_dtype(te_dtype: int) -> torch.dtype:
    """Converts a member of TE's `DType` to the torch dtype."""
    return _TORCH_DTYPES[int(te_dtype)]
