"""The encodings of requests and responses: msgpack, packed columns and Arrow."""
