"""The transformers engine: one device, or plain data parallelism."""
