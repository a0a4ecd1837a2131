from rayreplay.cli import main

main()
