"""Counts a model's FLOPs, MACs and parameters at torch's dispatcher, on any device or on none."""

from opdock.flops._cost import Cost
from opdock.flops._deepspeed import get_model_profile
from opdock.flops._formulas import register_formula
from opdock.flops._profile import profile
from opdock.flops._result import Profile

__all__ = ["Cost", "Profile", "get_model_profile", "profile", "register_formula"]
