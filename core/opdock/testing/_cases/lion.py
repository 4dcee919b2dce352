from opdock import optim
from opdock.testing._cases import _foreach
from opdock.testing._cases._optimizers import Contest

_OPTIONS = {"lr": 0.25, "weight_decay": 0.5, "betas": (0.5, 0.75)}

cases = Contest("lion", optim.Lion, _foreach.Lion, _foreach.Lion, 5, _OPTIONS).cases
