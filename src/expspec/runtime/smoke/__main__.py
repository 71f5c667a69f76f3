import sys

from expspec.runtime.smoke.launches import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
