"""Checks and timings of ops on a real device, which `opdock bench` prints."""
