"""`python -m sweepfit` is the `sweepfit` command."""

from sweepfit.cli.main import main

if __name__ == "__main__":
    main()
