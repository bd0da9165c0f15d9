"""Times ogive beside the fastest of its peers. Run `python -m benchmarks.speed --help`."""
