name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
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
      - run: .ci/run
