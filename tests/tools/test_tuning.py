"""`fused-ce tune`, and the tables that it saves, on the host build of the CUDA source."""

import json
import re
import shutil
import warnings
from unittest import mock

import pytest
import torch

import fused_ce
from bench import sweep
from fused_ce._cli import main, tune
from fused_ce._cli.backends import CPU
from fused_ce._kernels import native, tuning

from ..support import cuda_host
from ..support.backends import skip_unless_cuda_can_be_built
from ..support.commands import ON_HOST, ROOT, succeed

SMALL = ("--max-row-bytes=128", "--shrink=100000")
HEADER = ROOT / "csrc/cuda/launch_table.h"


@pytest.fixture(autouse=True)
def _an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuning.load.cache_clear()
    yield
    tuning.load.cache_clear()


@pytest.fixture(params=["cuda_host"])
def in_force(monkeypatch):
    """What the library was last given, by dtype."""
    cuda_host.load()
    tables, real = {}, tuning.set_table

    def spy(backend, device, dtype, table):
        real(backend, device, dtype, table)
        tables[dtype] = table

    monkeypatch.setattr(tuning, "set_table", spy)
    monkeypatch.setattr(tune, "default_device", lambda: CPU)
    yield tables
    for dtype in tuning.DTYPES:
        real("cuda_host", CPU, dtype, [])


def tune_here():
    return main(["tune", "--backend=cuda_host", "--dtype=bfloat16", *SMALL])


def test_a_later_process_on_cuda_host_loads_what_tune_saved(tmp_path):
    report = succeed(*ON_HOST, "tune", *SMALL)
    assert len(re.findall(r"two_pass_threads \d+, .* chosen .* built in .* from L2", report)) == 6
    (file,) = tmp_path.glob("fused_ce/*")
    assert json.loads(file.read_text())["tables"].keys() == tuning.DTYPES.keys()
    assert f"launch table: tuned, from {file}" in succeed(*ON_HOST, "status")


def test_the_sweep_on_cuda_host_rewrites_the_header(tmp_path):
    header = shutil.copy(HEADER, tmp_path)
    assert "now rebuild" in succeed(*ON_HOST, "sweep", header, "--write", *SMALL)
    assert "Measured on: host." in (tmp_path / HEADER.name).read_text()
    assert not (tmp_path / "fused_ce").exists()


def test_the_sweep_changes_the_launches_and_nothing_else(in_force):
    source, table = HEADER.read_text(), tuning.default_table("cuda_host")
    words = re.sub("Measured on: .*", "Measured on: a GPU.", source).split()
    assert sweep.refill(source, table, "a GPU").split() == words
    changed = sweep.refill(source, [row | {"forward_threads": 1024} for row in table], "a GPU")
    assert len(re.findall(r"\{ *\w+, +1024,", changed)) == len(table)


def test_the_fastest_launch_is_kept_unless_it_is_wrong(in_force, monkeypatch, capsys):
    def threads():
        return in_force["bfloat16"][0]["forward_threads"]

    real = fused_ce.cross_entropy
    monkeypatch.setattr(tune, "seconds", lambda *_: 1 / threads())
    monkeypatch.setattr(fused_ce, "cross_entropy", lambda *a, **k: real(*a, **k) + (threads() == 8))
    assert tune_here() == 0
    assert "dropped forward_threads 8, which is WRONG in plain" in capsys.readouterr().out
    saved, default = json.loads(tuning.path(CPU).read_text()), tuning.default_table("cuda_host")
    assert saved["tables"]["float32"] == default
    fastest = [row | {"forward_threads": 4} for row in default[:2]]
    assert saved["tables"]["bfloat16"] == fastest + default[2:]


def test_nothing_is_saved_when_no_launch_is_right(in_force, monkeypatch, capsys):
    monkeypatch.setattr(fused_ce, "cross_entropy", lambda x, *a, **k: x.sum())
    with pytest.raises(SystemExit, match="1"):
        tune_here()
    assert "Nothing was saved: no forward launch is right" in capsys.readouterr().err
    assert not tuning.path(CPU).exists()
    assert in_force["bfloat16"] == []


def test_lack_of_memory_is_not_blamed_on_a_launch(in_force, monkeypatch, capsys):
    monkeypatch.setattr(fused_ce, "cross_entropy", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(SystemExit, match="1"):
        tune_here()
    printed = capsys.readouterr()
    assert "Nothing was saved: out of memory" in printed.err
    assert "dropped" not in printed.out


def save_one_launch(backend, device, **columns):
    table = [tuning.default_table(backend)[-1] | columns]
    tuning.save(device, dict.fromkeys(tuning.DTYPES, table))
    return table


def test_a_saved_table_changes_the_launch(in_force):
    x, target = 3 * torch.randn(600, 1000), torch.randint(1000, (600,))
    with fused_ce.use_backend("cuda_host"):
        before = fused_ce.cross_entropy(x, target, reduction="none")
        save_one_launch("cuda_host", CPU, forward_threads=2)
        assert tuning.load("cuda_host", CPU).source == tuning.path(CPU)
        after = fused_ce.cross_entropy(x, target, reduction="none")
    torch.testing.assert_close(after, before)
    assert not torch.equal(after, before)  # other threads sum in another order


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:100], "is ignored"),
        (lambda text: "[]", "is ignored"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "it has format 2"),
        (lambda text: text.replace('"host"', '"Other GPU"'), "measured on Other GPU"),
        (lambda text: text.replace('"float16"', '"half"'), "it lacks 'float16'"),
        (lambda text: text.replace("backward_threads", "warps"), "do not have the columns"),
        (
            lambda text: '"forward_threads": 3'.join(text.rsplit('"forward_threads": 2', 1)),
            "threads",
        ),
        (lambda text: text.replace(str(tuning.ANY_BYTES), "64"), "is ignored"),
    ],
    ids=["cut", "other JSON", "format", "GPU", "dtype", "column", "last launch", "bound"],
)
def test_a_damaged_or_foreign_table_warns_once_and_is_ignored(in_force, damage, words):
    save_one_launch("cuda_host", CPU, forward_threads=2)
    file = tuning.path(CPU)
    file.write_text(damage(file.read_text()))
    with pytest.warns(UserWarning, match=words) as warned:
        loaded = [tuning.load("cuda_host", torch.device("cpu", index)) for index in range(2)]
    assert len({str(each.message) for each in warned}) == 1  # which Python shows once
    assert loaded[0].source is None
    assert in_force == {dtype: [] for dtype in tuning.DTYPES}


def test_the_cuda_library_gets_each_gpus_own_table_at_first_use(monkeypatch):
    skip_unless_cuda_can_be_built()
    assert native.load("cuda") is None
    given, models = [], {6: "NVIDIA H100 80GB HBM3", 7: "NVIDIA L4"}
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: models[device.index])
    monkeypatch.setattr(torch.ops.fused_ce, "cuda_require_code", lambda index: None)
    real = torch.ops.fused_ce.cuda_set_launch_table
    monkeypatch.setattr(torch.ops.fused_ce, "cuda_set_launch_table", lambda *a: given.append(a))
    (row,) = save_one_launch("cuda", torch.device("cuda", 6))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [native.why_no_cuda(index) for index in (7, 6, 6)] == [None] * 3
    assert given == [(6, dtype, list(row.values())) for dtype in range(3)]
    real(*given[0])
    real(6, 0, [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_tune_says_so(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune"])
    assert "torch sees no GPU" in capsys.readouterr().err
