"""Process start-up, HTTP connections on the event loop, TLS, logging and the failover role."""
