"""Starting ranks is slow, so each group of them stays up, and runs one `on_*` function per test."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist

from ..support.ranks import join, on_rank


@pytest.fixture(scope="package", params=[2, 3])
def ranks(request, tmp_path_factory):
    size, store = request.param, tmp_path_factory.mktemp("group") / "store"
    spawn = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn, join, (rank, size, store)) for rank in range(size)]

    def run(function, *arguments):
        futures = [pool.submit(on_rank, function, *arguments) for pool in pools]
        for error in [future.exception() for future in futures]:
            if error:
                raise error

    yield run
    run(dist.destroy_process_group)
    for pool in pools:
        pool.shutdown()
