"""Forks and workers of a process whose OpenMP threads have run. Any mistake is a deadlock."""

import multiprocessing
import threading

import torch
from torch.utils.data import DataLoader

LARGE = 2**21  # enough for a second thread


def check_kernels():
    import ogive as og

    # torch's own operations hang in such a fork, so NumPy prepares and checks the data.
    x = torch.arange(-3.0, 5.0).numpy().repeat(LARGE // 8)
    threads = torch.get_num_threads()
    assert (og.relu(torch.from_numpy(x)).numpy() == x.clip(0)).all()
    assert (og.relu(x) == x.clip(0)).all()
    assert torch.get_num_threads() == threads


def check_new_formula():
    import ogive as og

    assert og.activation(lambda x: 3 * x + 0.125)(torch.ones(2)).tolist() == [3.125] * 2


def collate(batch):
    check_kernels()
    return batch


def in_fork(check):
    process = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    process.start()
    process.join(600)
    assert process.exitcode == 0, check


def fork_while_held(lock):
    held = threading.Event()

    def hold():
        with lock:
            held.set()
            threading.Event().wait(0.2)

    threading.Thread(target=hold).start()
    held.wait()
    in_fork(check_new_formula)


def main():
    torch.set_num_threads(2)
    torch.ones(LARGE).exp()
    in_fork(check_kernels)  # before ogive is imported
    check_kernels()
    in_fork(check_kernels)
    for method in ("fork", "spawn"):
        loader = DataLoader(
            [1, 2], num_workers=1, collate_fn=collate, multiprocessing_context=method
        )
        assert list(loader) == [[1], [2]]

    from ogive.graph import node
    from ogive.targets.cpu import jit

    fork_while_held(node._nodes_lock)
    fork_while_held(jit._lock)


if __name__ == "__main__":
    main()
