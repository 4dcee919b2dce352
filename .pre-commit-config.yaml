# The tools are those that `make lint` installs, so the hooks and CI cannot disagree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: imports
        name: import direction
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
