"""Drop-in optimizers that update many tensors in one native call."""

from opdock.optim._adam import Adam, AdamW

__all__ = ["Adam", "AdamW"]
