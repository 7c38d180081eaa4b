"""`python -m kbp_plugin` is `kbp`."""

from kbp_plugin.cli import main

if __name__ == "__main__":
    main()
