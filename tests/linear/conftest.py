import pytest

from ..support import backends


@pytest.fixture(autouse=True)
def _in_tiles(request):
    """Small calls take whole logits, and most of these tests' calls are small."""
    if request.node.get_closest_marker("as_users_route"):
        yield
    else:
        with backends.rerouted(backends.always_in_blocks()):
            yield
