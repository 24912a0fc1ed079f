"""Site membership, coverage and peer RPC, which let many sites act as one database."""
