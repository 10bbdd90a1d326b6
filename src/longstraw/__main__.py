"""`python -m longstraw` is the `longstraw` command."""

from longstraw.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
