"""Finds the token in a request."""

from werkzeug.datastructures import Authorization

from rgma_servlet.auth.principal import build_unauthorized_error
from rgma_servlet.http.messages import Request

# InfluxDB 1 accepts credentials in the query string, as `u` and `p`.
_PASSWORD_PARAMETER_PATHS = ("/write", "/query")


def extract_token(request: Request) -> str:
    """Return the request's token. Raises `PermanentError` (`unauthorized`) if it has none."""
    path = request.target.path
    if path in _PASSWORD_PARAMETER_PATHS and (password := request.target.arguments.get("p")):
        return password.strip()
    # Accept InfluxDB's authentication schemes only outside /v1/, because browsers cache Basic credentials.
    return parse_authorization(request.headers.get("authorization", ""), is_agent=not path.startswith("/v1/"))


def parse_authorization(header: str, is_agent: bool = False) -> str:
    scheme, _, token = header.partition(" ")
    scheme = scheme.lower()
    if scheme == "bearer" or (is_agent and scheme == "token"):
        return token.strip()
    if is_agent and scheme == "basic" and (authorization := Authorization.from_header(header)):
        return (authorization.password or "").strip()
    raise build_unauthorized_error("this needs a token: set RGMA_TOKEN, or send `Authorization: Bearer TOKEN`")
