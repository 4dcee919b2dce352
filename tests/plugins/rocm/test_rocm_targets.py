import pytest

from opdock import Sources, host
from opdock_rocm import _search, _targets, opdock_recipes


@pytest.mark.parametrize(
    ("typed", "targets"),
    [
        ("gfx1100;gfx942, GFX90A gfx908", "gfx908 gfx90a gfx942 gfx1100"),
        ("gfx90a:xnack-:sramecc+;gfx90a:xnack+", "gfx90a:sramecc+:xnack- gfx90a:xnack+"),
    ],
)
def test_lists_are_read_as_people_type_them(typed, targets):
    assert _targets.parse(typed) == targets.split()


@pytest.mark.parametrize("typed", ["942", "sm_90", "gfx9", "gfx90a:xnack", "gfx90a:xnack+:xnack-"])
def test_anything_else_is_refused(typed):
    with pytest.raises(ValueError, match="is not a ROCm target"):
        _targets.parse(typed)


def test_code_fits_if_the_features_that_it_names_match():
    assert _targets.runnable_on("gfx90a:sramecc+:xnack-") == [
        "gfx90a",
        "gfx90a:sramecc+",
        "gfx90a:xnack-",
        "gfx90a:sramecc+:xnack-",
    ]


def test_the_runtime_is_torchs_and_the_compiler_is_the_users(tmp_path, monkeypatch):
    places = ["_rocm_sdk_core", "torch", "named", "system"]
    for place in places:
        (tmp_path / place / "lib").mkdir(parents=True)
        for name in ("libamdhip64.so.6", f"libhiprtc.so.{5 if place == 'system' else 6}.3"):
            (tmp_path / place / "lib" / name).touch()
    torch = host.TorchBuild(version="2.9", folder=str(tmp_path / "torch"), hip="6.3")
    monkeypatch.setattr(host, "torch_build", lambda: torch)
    monkeypatch.setattr(_search, "SYSTEM_ROOTS", [str(tmp_path / "system")])
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "named"))
    assert [path.split("/")[-3] for path in _search.libraries("libamdhip64")][:4] == places
    compilers = [(each.path.split("/")[-3], bool(each.rejected)) for each in _search.compilers()]
    assert compilers[:4] == [
        ("named", False),
        ("_rocm_sdk_core", False),
        ("torch", False),
        ("system", True),
    ]


@pytest.mark.parametrize("name", ["torch/lib/libhiprtc.so", "_rocm_sdk_core/lib/libhiprtc.so.7"])
def test_code_from_a_wheels_hiprtc_states_the_rocm_that_it_needs(tmp_path, monkeypatch, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).touch()
    torch = host.TorchBuild(
        version="2.9", folder=str(tmp_path / "torch"), hip="7.1.25424-4179531dcd"
    )
    monkeypatch.setattr(host, "torch_build", lambda: torch)
    for variable in _search.HOME_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    best = opdock_recipes(Sources(files=[__file__]), "gfx942")[0]
    assert (best.toolchain, best.needs_runtime) == ("hiprtc 7.1", (7,))
    assert "-mcode-object-version=5" in best.steps[0].command  # whatever the minor release
