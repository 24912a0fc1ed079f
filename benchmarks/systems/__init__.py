"""One driver module per system.

Drivers are imported on demand, so that a missing client library skips only its system.
"""

from pkgutil import resolve_name

from benchmarks.processes import find_program
from benchmarks.systems.base import System

RGMA = "rgma"
DRIVERS = {
    RGMA: "servlet:Servlet",
    "clickhouse": "clickhouse:ClickHouse",
    "postgresql": "postgresql:PostgreSQL",
    "victoriametrics": "victoriametrics:VictoriaMetrics",
    "influxdb": "influxdb:InfluxDB",
    "redis": "redis_streams:RedisStreams",
    "nats": "jetstream:JetStream",
}


class NotInstalledError(Exception):
    """A system's server or client library is not installed. The message gives the install command."""


def load_system(name: str) -> type[System]:
    try:
        system: type[System] = resolve_name(f"{__name__}.{DRIVERS[name]}")
    except ModuleNotFoundError as error:
        raise NotInstalledError(f"{error}; pip install -r benchmarks/requirements.txt") from error
    if find_program(system.program) is None:
        raise NotInstalledError(f"{system.program} not found; apt install {system.debian_package}")
    return system
