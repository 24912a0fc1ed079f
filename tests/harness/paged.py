"""A paged log service like DataONE's getLogRecords. It uses SQLite, so large offsets have a realistic cost."""

import json
import sqlite3
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from rgma.codec import wire

COLUMNS = "entryId INTEGER, event TEXT"
_IN_RANGE = "FROM log WHERE time >= ? AND time < ?"


class PagedLog:
    def __init__(self, max_page_size=1000, as_xml=False):
        self.max_page_size, self.as_xml = max_page_size, as_xml
        # Applied to each record before it is returned.
        self.transform_entry = lambda entry: entry
        # Called with each request's parameters. It may return an HTTP status for the response.
        self.on_request = lambda _: None
        self._lock = threading.RLock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.executescript("CREATE TABLE log (id, event, time); CREATE INDEX by_time ON log (time, id)")
        self._server = HTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"log": self}))
        self.url = f"http://127.0.0.1:{self._server.server_port}/log"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def add_records(self, records):
        """Add records of the form (id, event, microseconds since the epoch)."""
        with self._lock:
            self._database.executemany("INSERT INTO log VALUES (?, ?, ?)", records)

    def delete_records(self, before):
        with self._lock:
            self._database.execute("DELETE FROM log WHERE time < ?", [before])

    def render_page(self, parameters):
        bounds = [wire.to_micros(datetime.fromisoformat(parameters[name])) for name in ("fromDate", "toDate")]
        limit_and_offset = [min(int(parameters["count"]), self.max_page_size), int(parameters["start"])]
        with self._lock:
            ((total,),) = self._database.execute(f"SELECT count(*) {_IN_RANGE}", bounds)
            rows = self._database.execute(
                f"SELECT * {_IN_RANGE} ORDER BY time, id LIMIT ? OFFSET ?", bounds + limit_and_offset
            )
            entries = [
                self.transform_entry({"entryId": id_, "event": event, "dateLogged": wire.from_micros(time).isoformat()})
                for id_, event, time in rows
            ]
        if not self.as_xml:
            return json.dumps({"total": total, "logEntry": entries})
        entry_bodies = ("".join(f"<{name}>{value}</{name}>" for name, value in entry.items()) for entry in entries)
        entries_xml = "".join(f"<logEntry>{entry_body}</logEntry>" for entry_body in entry_bodies)
        return f'<d:log xmlns:d="urn:log" total="{total}">{entries_xml}</d:log>'

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parameters = dict(parse_qsl(urlsplit(self.path).query))
        status = self.log.on_request(parameters) or 200
        body = self.log.render_page(parameters).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
