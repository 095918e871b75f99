import pytest

from kd_jax import distill


@pytest.fixture(scope="session")
def teacher_outputs(teacher, digits):
    return distill.study(teacher, digits.train)
