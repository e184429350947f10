"""The host functions `audit`, `shield` and `guard`, and the methods that they run."""
