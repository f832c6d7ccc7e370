"""`fit` beside other convex regressors: `python -m benchmarks.fitting --klax PYTHON`."""

import argparse
import runpy
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import cnfjax
from benchmarks import measure, peers, targets


def with_cnfjax(x, y, queries):
    model, report = cnfjax.fit(x, y, progress=False)
    return np.asarray(model(queries)), report.lipschitz / report.lipschitz_lower


def with_klax(python, x, y, queries):
    with tempfile.TemporaryDirectory() as folder:
        data, result = Path(folder, "data.npz"), Path(folder, "predictions.npy")
        np.savez(data, x=x, y=y, queries=queries)
        subprocess.run([python, peers.__file__, data, result], check=True)
        return np.load(result)


def compare(task, klax):
    """Each contender gets a fresh process, so its time includes importing and compiling."""
    x, y, queries, truth = task
    centre, spread = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    scaled = (x - centre) / spread, (y - y.mean()) / y.std(), (queries - centre) / spread
    scaled = [np.float32(array) for array in scaled]

    def error(predicted):
        return np.sqrt(np.mean((predicted - truth) ** 2)) / truth.std()

    ((ours, ratio), _), seconds = measure.timed(
        lambda: measure.in_fresh_process(with_cnfjax, x, y, queries)
    )
    row = [error(ours), seconds, ratio]
    if klax is not None:
        for peer in (
            lambda: measure.in_fresh_process(peers.maxout, *scaled)[0],
            lambda: with_klax(klax, *scaled),
        ):
            predicted, seconds = measure.timed(peer)
            row += [error(y.mean() + y.std() * predicted), seconds]
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--klax", help="a Python that has klax; without it, no peers run")
    parser.add_argument("--tasks", help="a Python file with its own TASKS, like targets.py")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="medians over these")
    options = parser.parse_args()
    tasks = runpy.run_path(options.tasks)["TASKS"] if options.tasks else targets.TASKS

    measure.print_machine()
    peer_columns = ["four maxout networks", "s", "klax", "s"] if options.klax else []
    measure.print_header("task", "samples", "fit", "s", "Lipschitz upper / lower", *peer_columns)
    for name, draw in tasks.items():
        drawn = [draw(seed) for seed in options.seeds]
        rows = [compare(task, options.klax) for task in drawn]
        measure.print_row(name, len(drawn[0][0]), *np.median(rows, 0).tolist())


if __name__ == "__main__":
    main()
