from opdock import optim
from opdock.testing._cases import _foreach
from opdock.testing._cases._optimizers import Contest

# No element can be written until the norms are known, so three tensors are read again: 7 + 3.
cases = Contest(
    "lamb", optim.Lamb, _foreach.Lamb, _foreach.Lamb, 10, {"lr": 0.25, "eps": 0.1}
).cases
