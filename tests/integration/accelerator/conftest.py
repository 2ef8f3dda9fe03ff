import pytest

from tests.accelerator import native


@pytest.fixture(autouse=True, scope="package")
def compiled_device():
    """Before any task needs it, as some of them have short timeouts."""
    native.build()
