"""Stand-ins for providers' software."""
