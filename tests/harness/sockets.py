"""HTTP requests on raw sockets, to simulate clients that stall or disconnect."""

import json
import socket


def send_raw_post(servlet, target, content, withheld_bytes=0):
    """Send a request except for its last `withheld_bytes`, and return the socket with the response unread."""
    body = json.dumps(content)
    headers = f"Host: servlet\r\nAuthorization: Bearer {servlet.token}\r\nContent-Type: application/json"
    request = f"POST {target} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    connection = socket.create_connection(("127.0.0.1", servlet.port), timeout=60)
    connection.sendall(request[: len(request) - withheld_bytes])
    return connection


def read_until(connection, expected):
    received = b""
    while expected not in received:
        data = connection.recv(65536)
        assert data, received
        received += data
    return received


def open_raw_stream(servlet, sql):
    """Start a continuous query as curl would, and return the socket after the first cursor has arrived."""
    connection = send_raw_post(servlet, "/v1/query", {"type": "continuous", "sql": sql})
    read_until(connection, b'"cursor"')
    return connection
