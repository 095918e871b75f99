"""Loading a user's code by reference."""

import pytest

from kd_jax.errors import UserError
from kd_jax.plugins import load_object


def test_load_object_distinguishes_files_with_equal_names(tmp_path):
    for directory_name in ("a", "b"):
        (tmp_path / directory_name).mkdir()
        (tmp_path / directory_name / "plugin.py").write_text(f"VALUE = {directory_name!r}")
    assert [load_object(f"{tmp_path / directory_name}/plugin.py:VALUE") for directory_name in ("a", "b")] == ["a", "b"]


def test_load_object_retries_after_failed_import(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        load_object(f"{tmp_path}/plugin.py:VALUE")
    (tmp_path / "plugin.py").write_text("VALUE = 4")
    assert load_object(f"{tmp_path}/plugin.py:VALUE") == 4
