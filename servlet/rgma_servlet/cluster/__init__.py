"""The high-availability backend: logs in JetStream, all other state in PostgreSQL, and one active servlet at a time.

The lease only elects the active servlet. The term is the fencing token: every write to a stream or to the database
checks it, so a deposed servlet cannot write.
"""
