"""Runs ClickHouse in process, on the directory in the first argument. It imports only chdb, so any Python can run it.

Each line of input is a statement, as a JSON string. Each line of output has its duration in seconds and its rows.
"""

import json
import sys
import time

from chdb.session import Session


def main() -> None:
    with Session(sys.argv[1]) as session:
        session.query("SET output_format_json_quote_64bit_integers = 0, session_timezone = 'UTC'")
        for line in sys.stdin:
            start_time = time.perf_counter()
            output = session.query(json.loads(line), "JSONCompactEachRow").bytes()
            seconds = time.perf_counter() - start_time
            print(json.dumps([seconds, list(map(json.loads, output.splitlines()))]), flush=True)


if __name__ == "__main__":
    main()
