from opdock.testing import BackendSuite


class TestExample(BackendSuite):
    backend = "example"
    ops = ("snake",)
