"""The HTTP API. Each route decodes its request, calls one service and encodes the response."""
