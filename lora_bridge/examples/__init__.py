"""The tools and environments that the shipped recipes name. Copy one to start your own."""
