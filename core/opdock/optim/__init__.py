"""Drop-in optimizers that update many tensors in one native call."""

from opdock.optim._adagrad import Adagrad
from opdock.optim._adam import Adam, AdamW
from opdock.optim._lamb import Lamb
from opdock.optim._lion import Lion

__all__ = ["Adagrad", "Adam", "AdamW", "Lamb", "Lion"]
