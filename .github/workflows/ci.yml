name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for torch's CUDA build, and let tests make their own namespaces
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
