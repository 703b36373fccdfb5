"""What is decided before any weights load: the engine, and whether the run fits in memory."""
