import sys

from expspec.runtime.smoke.launches import main

sys.exit(main(sys.argv[1:]))
