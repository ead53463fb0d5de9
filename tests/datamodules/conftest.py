import pytest

pytest.register_assert_rewrite("tests.datamodules.files")

from tests.datamodules.files import Sample  # noqa: E402


@pytest.fixture
def sample():
    return Sample()
