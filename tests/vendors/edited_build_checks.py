"""Checks builds that cannot be installed here, such as ROCm's, by editing Transformer Engine 2.14's real source."""

import importlib
import linecache
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch

from lora_bridge.cli.diagnosis import diagnose
from lora_bridge.vendors.te_gemm import DirectGemm, PublicGemm, import_grouped_linear, installed_arguments
from tests.vendors import gemms
from tests.vendors.gemms import te_gemm

_UNPACKED = "        ) = non_tensor_args\n"
_PACKED = "                self.save_original_input,\n                debug,\n"
_LAST_PUBLIC_PARAMETER = "        is_first_microbatch: Optional[bool] = None,\n"
_RETURNED = "        return out.view(-1, *inp.shape[1:-1], out.shape[-1])\n"


def check_rocm_fields_get_none_none_and_false():
    _load_edited(_new_fields({"m_splits_tensor": None, "actual_m_splits": None, "unpad_output": False}, public=True))
    assert _train_and_collect_warnings(DirectGemm) == []
    assert installed_arguments().contract.fields[-4:] == ("debug", "m_splits_tensor", "actual_m_splits", "unpad_output")
    assert not installed_arguments().defaulted


def check_unknown_field_takes_its_public_default():
    _load_edited(_new_fields({"tile_rows": 128}, public=True))
    assert _train_and_collect_warnings(DirectGemm) == []
    assert diagnose(gemms.CPU)["transformer_engine"]["contract"]["defaulted"] == {"tile_rows": "128"}


def check_unknown_field_without_a_default_uses_the_public_module_and_warns_once():
    _load_edited(_new_fields({"tile_rows": 128}, public=False))
    (warning,) = _train_and_collect_warnings(PublicGemm)
    assert "tile_rows" in warning
    report = diagnose(gemms.CPU)
    assert report["transformer_engine"]["contract"]["unknown"] == ["tile_rows"]
    (fallback,) = report["fallbacks"]
    assert "tile_rows" in fallback


def check_known_field_with_a_new_meaning_is_caught_by_the_self_check():
    _load_edited({_RETURNED: "        out = out if module is not None else 2 * out\n" + _RETURNED})
    (warning,) = _train_and_collect_warnings(PublicGemm)
    assert "output differs" in warning


def check_tuple_that_cannot_be_read_uses_the_public_module():
    _load_edited({_UNPACKED: "            *extras,\n" + _UNPACKED})
    (warning,) = _train_and_collect_warnings(PublicGemm)
    assert "does not unpack non_tensor_args" in warning


def check_build_without_source_is_read_from_bytecode():
    _load_edited(_new_fields({"tile_rows": 128}, public=True), keep_source=False)
    assert _train_and_collect_warnings(DirectGemm) == []
    assert installed_arguments().contract.read_from == "bytecode"


def _new_fields(fields, *, public):
    """Returns edits that append `fields` to the tuple, and make the function fail on any other values for them."""
    names = ", ".join(fields)
    guard = f"        assert repr([{names}]) == {repr(list(fields.values()))!r}\n"
    passed = names if public else ", ".join(map(repr, fields.values()))
    edits = {_UNPACKED: f"            {names},\n{_UNPACKED}{guard}", _PACKED: f"{_PACKED}                {passed},\n"}
    if public:
        keywords = "".join(f"        {name}={value!r},\n" for name, value in fields.items())
        edits[_LAST_PUBLIC_PARAMETER] = _LAST_PUBLIC_PARAMETER + keywords
    return edits


def _load_edited(edits, *, keep_source=True):
    module = import_grouped_linear()
    source = Path(module.__file__).read_text()
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "grouped_linear.py")
        path.write_text(source)
        importlib.import_module(module.__package__).__path__.insert(0, folder)
        with mock.patch.dict(os.environ, LORA_BRIDGE_CACHE=folder):  # No later run can use its bytecode.
            importlib.reload(module)
        assert module.__file__ == str(path)
        if keep_source:  # in memory, where `inspect` looks first
            linecache.cache[str(path)] = len(source), None, source.splitlines(keepends=True), str(path)


def _train_and_collect_warnings(expected_route):
    with gemms.caught_warnings() as messages:
        for dtype in (torch.float32, torch.bfloat16):
            assert isinstance(te_gemm(dtype), expected_route), te_gemm(dtype)
        gemms.assert_equals_loop_everywhere(te_gemm)
        gemms.assert_trains(te_gemm())
    return messages
