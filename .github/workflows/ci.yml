name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"  # Mondays
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The runners have no GPU, and torch's CUDA libraries would take several GB.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  check:
    name: make ${{ matrix.targets }} (Python ${{ matrix.python }})
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", targets: lint docs}
          - {python: "3.11", targets: test}
          - {python: "3.12", targets: test}
          - {python: "3.13", targets: test}
          - {python: "3.14", targets: test}
          - {python: "3.11", targets: test-slow}
          - {python: "3.11", targets: test-oldest}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: make ${{ matrix.targets }}

  # The package uses some non-public interfaces, whose tests fail here when a release changes one.
  newest:
    name: Newest torch and Dask
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make .venv/.installed
      - run: .venv/bin/pip install --upgrade torch dask distributed
      - run: make --keep-going test test-slow
