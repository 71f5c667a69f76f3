import pytest

from support.gpu import Machine


@pytest.fixture(scope="session")
def machine():
    return Machine.here()


@pytest.fixture(params=["stand-in", pytest.param("this machine", marks=pytest.mark.gpu)])
def either(request):
    """The stand-in for CUDA, so that the test runs everywhere, and then the machine's own GPU."""
    return Machine.stand_in() if request.param == "stand-in" else Machine.here()
