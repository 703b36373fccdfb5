"""The adapter core: factors, their products and their sharding. Imports only torch."""
