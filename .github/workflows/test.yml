name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15] # macos-15 runs on Apple silicon
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
      - name: Check that drafts change no reply on Apple silicon
        if: runner.os == 'macOS'
        shell: bash # so that a failed check fails the pipe
        run: >-
          .venv-dev/bin/python main.py --report --model HuggingFaceTB/SmolLM2-360M-Instruct
          | tee -a "$GITHUB_STEP_SUMMARY"
