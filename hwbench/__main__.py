from hwbench.cli.app import main

main()
