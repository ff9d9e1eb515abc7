"""`python -m thoughtbeam` runs the command."""

from thoughtbeam.cli.main import main

if __name__ == "__main__":
    main()
