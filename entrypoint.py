"""The container's way in: the `quantvet` command, which runs the Action when a workflow gives it no arguments."""

from validator.cli import main

if __name__ == "__main__":
    main()
