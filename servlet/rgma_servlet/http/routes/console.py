"""Serves the web console's static files. They need no token: the page gets its data from the API."""

import base64
import hashlib
from importlib.metadata import distribution
from pathlib import Path

import flask
from werkzeug.exceptions import NotFound

from rgma_servlet.auth.login_codes import LoginCodeService
from rgma_servlet.http import encoding, wsgi
from rgma_servlet.http.credentials import parse_authorization

_CONSOLE_DIRECTORY = Path(__file__).parents[2] / "console"
# Independent of the system's MIME table, because a browser rejects a module with the wrong content type.
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# Plotly adds its rules by script, to a style element that stays empty. Its stylesheet for maps is blocked, and unused.
_EMPTY_STYLE_HASH = base64.b64encode(hashlib.sha256(b"").digest()).decode()
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' 'sha256-{_EMPTY_STYLE_HASH}'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
}


def build_routes(login_code_service: LoginCodeService) -> flask.Blueprint:
    blueprint = flask.Blueprint("console", __name__)
    files = {path.name: path for path in _CONSOLE_DIRECTORY.iterdir() if path.suffix in _CONTENT_TYPES}
    files["plotly.min.js"] = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))

    @blueprint.get("/", provide_automatic_options=False)
    @blueprint.get("/console/<name>", provide_automatic_options=False)
    def serve_file(name: str = "index.html") -> flask.Response:
        if name not in files:
            raise NotFound
        response = flask.send_file(files[name], _CONTENT_TYPES[files[name].suffix])
        response.headers.update(_SECURITY_HEADERS)
        return response

    @blueprint.post("/console/sign-in", provide_automatic_options=False)
    def redeem_login_code() -> flask.Response:
        token = login_code_service.redeem_code(parse_authorization(flask.request.headers.get("Authorization", "")))
        return wsgi.to_flask_response(encoding.build_response(encoding.JSON, {"token": token}))

    return blueprint
