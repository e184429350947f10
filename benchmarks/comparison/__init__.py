"""Timing our code against a peer's on the same work, in alternating separate processes."""
