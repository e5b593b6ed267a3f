"""`python -m minimoment`, which is how launchers start the command line."""

from minimoment.cli import main

if __name__ == "__main__":
    main()
