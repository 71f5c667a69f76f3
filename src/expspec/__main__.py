from expspec.cli import main

main()
