name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run

  everyday:
    strategy:
      fail-fast: false
      matrix:
        system: &systems [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - &python
        uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - &torch
        run: python -m pip install --constraint constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - &install
        run: python -m pip install --constraint constraints.txt ".[onnx]"
      - run: python tests/portability/everyday.py --rounds 3 --leave records
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: records

  exchange:
    name: ${{ matrix.system }} checks ${{ matrix.from }}
    needs: everyday
    strategy:
      fail-fast: false
      matrix:
        system: *systems
        from: *systems
    runs-on: ${{ matrix.system }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - *python
      - *torch
      - *install
      - uses: actions/download-artifact@v5
        with:
          name: ${{ matrix.from }}
          path: records
      - run: python tests/portability/everyday.py --rounds 0 --check records
