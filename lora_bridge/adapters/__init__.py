"""The adapter core: the factors A and B, their matmuls and their sharding. Imports only torch."""
