"""The durable state of producers, consumers and clean-up rules, which the code calls instances."""
