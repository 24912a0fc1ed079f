"""Read history into a pandas data frame, and print each host's mean load by the hour.

python history_frame.py --since 7d
"""

import argparse

import rgma

parser = argparse.ArgumentParser(description="Print the hourly mean load of each host in HostLoad.")
parser.add_argument("--since", default="1d", help="a duration before now, or an ISO 8601 time")
arguments = parser.parse_args()

with rgma.connect() as grid:
    result = grid.history("SELECT RgmaTimestamp AS time, site, host, load1 FROM HostLoad", since=arguments.since)
    # Arrow transfers typed columns, and creates no Python object per row.
    frame = result.to_arrow().to_pandas()

if frame.empty:
    raise SystemExit(f"HostLoad has no tuples since {arguments.since}")

frame["hour"] = frame["time"].dt.floor("h")
for name in ("site", "host"):
    frame[name] = frame[name].map(repr)  # Escape terminal control sequences in published names.
print(frame.pivot_table(index="hour", columns=["site", "host"], values="load1").round(2).to_string())
