"""The command line; the same program as the installed `flwr-baselines`."""

from flwr_baselines.cli import main

if __name__ == "__main__":
    main()
