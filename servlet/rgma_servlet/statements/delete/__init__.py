"""DELETE, at one site or across the grid."""
