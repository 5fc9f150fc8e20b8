# `make hooks` installs these. They run the tools of the project's own environment, so their versions match CI's.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
      - id: javascript
        name: ESLint and tsc
        entry: make check-javascript
        language: system
        types: [javascript]
        pass_filenames: false
