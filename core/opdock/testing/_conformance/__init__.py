"""The checks behind `opdock check` and `BackendSuite`. Only those that use a device import torch.

A check takes a `Subject` and returns what it saw. It fails by raising, best an `OpdockError`.
"""
