"""The ways to wait: the only code in which the blocking client and the asyncio client differ.

The client is written once, as coroutines that wait only through a `Runtime`. With `AsyncioRuntime`, they suspend. With
`ThreadRuntime`, they block their thread and never suspend, so `run_blocking` runs them without an event loop.
"""
