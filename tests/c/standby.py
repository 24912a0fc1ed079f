"""A mock HTTP server that rejects every request as a standby servlet does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class _RejectingHandler(BaseHTTPRequestHandler):
    def reject_request(self):
        standby = self.server
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        standby.requests.append(self.headers)
        is_same_site = not standby.site or self.headers["Rgma-Site"] in (None, standby.site)
        error = {
            "code": standby.code if is_same_site else "other_site",
            "message": "not here",
            "temporary": is_same_site,
        }
        self.send_response(503 if is_same_site else 400)
        self.send_header("Content-Type", "application/json")
        if standby.site:
            self.send_header("Rgma-Site", standby.site)
        self.end_headers()
        self.wfile.write(json.dumps({"error": error}).encode())

    do_GET = do_POST = do_PUT = reject_request


class MockStandby(HTTPServer):
    def __init__(self, site=None, code="standby"):
        super().__init__(("127.0.0.1", 0), _RejectingHandler)
        self.site, self.code = site, code
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
