"""The module that makes `python -m longstraw` run the `longstraw` command."""

from longstraw.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
