import sys

from attnkern.cli import main

if __name__ == "__main__":
    sys.exit(main())
