import pytest

from caravan.kernels.loader import INSTRUCTION_SETS, Dispatcher


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def dispatcher(request, kernels):
    if request.param not in kernels.instruction_sets:
        pytest.skip(f"this CPU has no {request.param}")
    return Dispatcher(kernels, request.param)
