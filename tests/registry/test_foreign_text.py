"""A report can be shown on any terminal, and pasted in public."""

import json

STEERING = "\x1b]0;title\x07\x1b[2J\r\x9b\u202e"


def test_a_plugins_text_stays_text(site):
    site.install("raises", f"raise RuntimeError({STEERING!r})")
    site.install(
        "names",
        f"""
        import os, opdock
        os.write(2, {STEERING!r}.encode() + b"\\xff")
        @opdock.hookimpl
        def opdock_detect():
            device = opdock.Device(index=0, name={STEERING!r}, arch={STEERING!r})
            return opdock.Detection(device_type="cpu", devices=[device], found={STEERING!r})
        """,
    )
    shown, data = site.opdock("report"), site.opdock("report", "--json").stdout
    assert shown.stdout.count(r"\x1b[2J") >= 4
    assert (shown.stdout + shown.stderr + data).replace("\n", "").isprintable()
    (named,) = (each for each in json.loads(data)["backends"] if each["name"] == "names")
    assert named["devices"][0]["name"] == STEERING


def test_the_report_holds_no_secret(site):
    leak = "import os, sys; print(os.environ, file=sys.stderr, flush=True)"
    site.install("leaks", leak, "raise OSError('cannot reach https://me:in-a-url@example.invalid')")
    site.install("quotes", "import os; raise KeyError(os.environ['HF_TOKEN'])")
    secrets = {"HF_TOKEN": "hf_first_secret", "AWS_SECRET_ACCESS_KEY": "second-secret"}
    secrets["OPDOCK_API_KEY"] = "third-secret"
    for words in ([], ["--json"]):
        done = site.opdock("report", *words, **secrets)
        assert "cannot reach https://" in done.stdout
        for secret in (*secrets.values(), "in-a-url"):
            assert secret not in done.stdout + done.stderr
