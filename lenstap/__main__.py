"""`python -m lenstap`, which is how torchrun starts it."""

from lenstap.cli.main import main

if __name__ == "__main__":
    main(prog_name="lenstap")
