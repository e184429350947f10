"""Adapters that reduce special inputs to one agent, one frame and one `Policy`."""
