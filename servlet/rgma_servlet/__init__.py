"""The servlet: the R-GMA server of one site."""
