"""Crash servlets repeatedly under traffic, and check that no tuple is lost, duplicated, reordered or spurious."""

import argparse
import logging
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.faults import shim
from tests.faults.cluster_runner import ClusterFaultRunner
from tests.faults.grid_runner import GridFaultRunner
from tests.faults.patches import SAFEGUARDS
from tests.faults.runner import SingleServletFaultRunner
from tests.harness import nats, postgres


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("--crashes", type=int, default=500, help="minimum number of crashes (default: %(default)s)")
    topology = parser.add_mutually_exclusive_group()
    topology.add_argument("--sites", type=int, default=1, help="number of sites in the grid (default: %(default)s)")
    topology.add_argument("--cluster", action="store_true", help="two servlets of a site in JetStream and PostgreSQL")
    parser.add_argument("--seed", type=int, default=1, help="random seed for the faults; thread timing varies")
    parser.add_argument("--without", choices=SAFEGUARDS, action="append", default=[], help="disable this safeguard")
    options = parser.parse_args(arguments)
    if options.cluster and not (nats.find_nats_server() and postgres.find_bin_directory()):
        parser.error("--cluster requires NATS and PostgreSQL (on Debian: apt-get install nats-server postgresql)")
    if not (options.cluster or shim.IS_AVAILABLE):
        parser.error("fault injection requires Linux and a C compiler")
    work_directory, start_time = Path(tempfile.mkdtemp(prefix="rgma-faults-")), time.monotonic()
    with _create_runner(options, work_directory) as runner:
        runner.run(options.crashes)
    for name, count in (dict(sorted(runner.counts.items())) | _count_tuples(runner.traffic)).items():
        print(f"{count:12,}  {name}")
    print(*runner.violations, f"{len(runner.violations)} violations in {time.monotonic() - start_time:.0f} s", sep="\n")
    if runner.violations:
        print(f"FAILED. The servlets' data directories and output are kept in {work_directory}")
        return 1
    shutil.rmtree(work_directory)
    print("PASSED: no tuple is lost, duplicated, reordered or spurious")
    return 0


def _create_runner(options, work_directory):
    if options.cluster:
        return ClusterFaultRunner(work_directory, options.seed, options.without)
    if options.sites > 1:
        return GridFaultRunner(work_directory, options.seed, options.without, options.sites)
    return SingleServletFaultRunner(work_directory, options.seed, options.without)


def _count_tuples(traffic):
    audit_log = traffic.audit_log
    counts = {"inserts retried with their key": traffic.retry_count}
    for name, is_acknowledged in (("tuples acknowledged", True), ("tuples of unknown outcome", False)):
        counts[name] = sum(
            len(vector.tuples) for vector in audit_log.vectors if vector.is_acknowledged == is_acknowledged
        )
    counts |= {f"tuples delivered: {name}": len(stream.delivered) for name, stream in audit_log.streams.items()}
    counts |= {"tuples in history": len(audit_log.history), "tuples in latest": len(audit_log.latest)}
    counts["tuples in the second table"] = len(audit_log.mirror)
    if audit_log.archive.rows:
        counts["tuples in the archiver"] = len(audit_log.archive.rows)
    if audit_log.sums:
        counts["tuples in the roll-up"] = int(sum(tuple_count for tuple_count, _total in audit_log.sums.values()))
    return counts


if __name__ == "__main__":
    logging.getLogger("rgma").setLevel(logging.ERROR)
    sys.exit(main())
