import sys

import pytest

import opdock.integrations


@pytest.mark.parametrize(
    ("extra", "package", "arguments"),
    [
        ("deepspeed", "deepspeed", ()),
        ("transformers", "transformers", (None,)),
        ("transformers", "accelerate", (None,)),
    ],
)
def test_a_missing_package_is_named(monkeypatch, extra, package, arguments):
    monkeypatch.setitem(sys.modules, package, None)  # Python's mark for "cannot be imported"
    with pytest.raises(opdock.OpdockError, match=f"pip install {package}"):
        getattr(opdock.integrations, extra).install(*arguments)


def test_naming_an_integration_imports_no_framework(site):
    site.run("""
        import sys, opdock.integrations
        opdock.integrations.deepspeed.install, opdock.integrations.transformers.install
        assert not {"torch", "transformers", "deepspeed"} & sys.modules.keys()
    """)


def _with_deepspeed(site, version):
    (site.folder / "deepspeed").mkdir()
    (site.folder / "deepspeed/__init__.py").write_text(f"__version__ = {version!r}")
    info = site.folder / f"deepspeed-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {version}\n")


@pytest.mark.parametrize("first", ["", "import deepspeed"])
def test_an_unknown_deepspeed_is_refused_and_still_works(site, first):
    _with_deepspeed(site, "0.20.30")
    said = site.run(f"""
        import opdock.integrations
        {first}
        try:
            opdock.integrations.deepspeed.install()
        except opdock.OpdockError as error:
            print(error)
        import deepspeed
    """).stdout
    assert "DeepSpeed 0.20.30; opdock knows" in said
    assert "pip install deepspeed==0.20.3" in said


def test_an_unchecked_deepspeed_that_does_not_fit_says_what_it_lacks(site):
    _with_deepspeed(site, "9.0")
    said = site.run("""
        import opdock.integrations
        opdock.integrations.deepspeed.install(check_version=False)
        try:
            import deepspeed
        except opdock.OpdockError as error:
            print(error)
    """).stdout
    assert "lacks something that opdock replaces" in said
    assert "deepspeed.accelerator" in said
