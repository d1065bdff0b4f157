# The tools of .venv, so that a commit is checked by the versions that `make test` uses.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        pass_filenames: false
        types: [python]
