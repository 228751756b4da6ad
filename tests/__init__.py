"""The Python side of the tests: fixtures, support code, end-to-end suites and the benchmark."""
