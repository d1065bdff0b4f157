"""One workload in one simulator. Each module is a program that prints a `Result`."""
