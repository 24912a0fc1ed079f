"""Publish this machine's load to the standard table HostLoad.

python publish_load.py RAL --every 10
"""

import argparse
import itertools
import os
import socket
import time

import rgma
from rgma_schemas import standard_tables

parser = argparse.ArgumentParser(description="Publish this machine's load to HostLoad.")
parser.add_argument("site")
parser.add_argument("--every", type=float, default=10, metavar="SECONDS")
parser.add_argument("--count", type=int, help="stop after this many readings")
arguments = parser.parse_args()

host_columns = {"site": arguments.site, "host": socket.gethostname(), "cores": os.cpu_count()}

with rgma.connect() as grid, grid.producer() as producer:
    producer.declare_table("HostLoad", create=standard_tables()["HostLoad"])
    for reading_index in itertools.islice(itertools.count(), arguments.count):
        if reading_index:
            time.sleep(arguments.every)
        load1, load5, load15 = os.getloadavg()
        # `insert` returns once the tuple is durable at the servlet, and retries during a restart.
        producer.insert("HostLoad", [host_columns | {"load1": load1, "load5": load5, "load15": load15}])
