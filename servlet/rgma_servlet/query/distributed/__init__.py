"""Latest and history queries over several sites: planning and scatter-gather."""
