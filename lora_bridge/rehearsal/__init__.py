"""Rehearsals: the real Megatron stack on CPU, to prove a layout before a cluster is booked."""
