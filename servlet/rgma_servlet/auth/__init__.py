"""Authentication with tokens signed by the grid's servlets or by an external OpenID Connect issuer."""
