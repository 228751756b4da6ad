"""The speed of the real daemon, as a client sees it over HTTP: `python -m tests.bench --help`."""
