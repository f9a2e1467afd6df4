# The tools come from the active .venv, so their versions are those that .ci/run uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(ggtools/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: import contracts
        entry: lint-imports
        language: system
        files: ^(ggtools/|pyproject\.toml$)
        pass_filenames: false
