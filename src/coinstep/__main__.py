"""`python -m coinstep` is the `coinstep` command."""

from .cli import main

if __name__ == "__main__":
    main()
