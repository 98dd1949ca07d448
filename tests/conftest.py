import gc

import pytest
import torch

from tests.models import save_tiny, tiny_tokenizer
from tests.stand_in import installed

# The suite runs one worker on each core.
torch.set_num_threads(1)


def pytest_collection_finish():
    # The collector would spend a twentieth of the run on walking the libraries' objects.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def stand_in():
    """The stand-in for CUDA, even where there is a GPU: for tests that count or steer it."""
    with installed() as machine:
        yield machine


@pytest.fixture(autouse=True)
def _cuda_device(request):
    marker = request.node.get_closest_marker("cuda")
    if marker and not torch.cuda.is_available():
        if marker.kwargs.get("real"):
            pytest.skip("needs a real GPU")
        request.getfixturevalue("stand_in")


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny-gpt2"))
