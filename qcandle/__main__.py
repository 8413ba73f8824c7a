from qcandle.cli.main import main

main()
