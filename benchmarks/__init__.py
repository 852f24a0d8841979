"""Speed, size and recall beside the peers: `python -m benchmarks --help`."""
