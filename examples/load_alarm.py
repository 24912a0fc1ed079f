"""Report when a host's load per core exceeds a limit, and when it recovers.

python load_alarm.py --limit 2
"""

import argparse

import rgma

parser = argparse.ArgumentParser(description="Report the hosts of HostLoad that are overloaded.")
parser.add_argument("--limit", type=float, default=1.5, help="maximum load per core")
arguments = parser.parse_args()

SELECT = "SELECT site, host, load1, load1 > cores * ? AS high FROM HostLoad WHERE load1 IS NOT NULL AND cores > 0"
overloaded: set[tuple[str, str]] = set()

# The snapshot delivers each host's current state first. The stream then resumes after any servlet outage.
with rgma.connect() as grid, grid.continuous(SELECT, [arguments.limit], snapshot=True) as readings:
    for site, host, load1, is_high in readings:
        if is_high != ((site, host) in overloaded):
            overloaded ^= {(site, host)}
            # !r escapes terminal control sequences and line breaks in published names.
            print(f"{'ALARM' if is_high else 'clear'} {host!r} at {site!r}: load {load1:.1f}", flush=True)
