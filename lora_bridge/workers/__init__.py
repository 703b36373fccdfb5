"""Runs users' rewards, tools and environments in other processes, concurrently and with timeouts. No torch."""
