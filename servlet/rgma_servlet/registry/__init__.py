"""The RgmaProducers and RgmaConsumers tables, and the expiry of their instances."""
