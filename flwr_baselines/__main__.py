from flwr_baselines.cli import main

main()
