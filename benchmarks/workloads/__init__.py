"""The registry of workloads and their performance targets."""

from benchmarks.systems.servlet import Servlet
from benchmarks.workloads.base import Workload
from benchmarks.workloads.consumers import CONSUMER_WORKLOADS
from benchmarks.workloads.inserts import INSERT_WORKLOADS
from benchmarks.workloads.memory import profile_memory
from benchmarks.workloads.reads import READ_WORKLOADS

WORKLOADS = {
    **INSERT_WORKLOADS,
    **CONSUMER_WORKLOADS,
    **READ_WORKLOADS,
    "memory": Workload("servlet memory", Servlet, profile_memory),
}
