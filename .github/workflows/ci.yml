name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last runs kinestream, and the others only jobs.
          python-version: |
            3.10
            3.12
            3.13
            3.14
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheel
      - run: pipx install dist/*.whl && cd / && kinestream demo --seconds 2 --no-trace
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
