from tpunb.cli import main

main()
