import pickle
import socket
import sys

import pytest

from tests.support import run_python
from tests.training.steps.shared_fits import LIKE_ONE_PROCESS
from tests.training.steps.support import assert_same_fit, fit, hidden
from tests.training.support import assert_identical


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    run_python("-m", "torch.distributed.run", *launch, "-m", "tests.training.steps.shared_fits", folder, **loopback)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_two_processes_equal_one_on_the_same_batches(ranks, name):
    assert ranks[0][name].model.step == "distributed: 2 processes"
    assert_same_fit(ranks[0][name], fit(hidden(), **LIKE_ONE_PROCESS[name]))


@pytest.mark.parametrize("name", [*LIKE_ONE_PROCESS, "drawn seed", "meddled"])
def test_both_processes_end_with_the_same_model(ranks, name):
    assert_identical(ranks[0][name], ranks[1][name])


def test_one_process_writes_checkpoints_and_all_resume(folder, ranks):
    assert [path.name for path in folder.glob("written by *")] == ["written by 0"]
    for results in ranks:
        assert_identical(results["resumed"], results["whole"])


def test_processes_can_train_alone(ranks):
    for seed, results in enumerate(ranks):
        assert_same_fit(results["alone"], fit(hidden(), seed=seed))


def test_processes_with_different_data_are_refused(ranks):
    assert all("number of training rows was 31, not 30" in results["mismatch"] for results in ranks)
