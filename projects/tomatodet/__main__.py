from tomatodet.cli.main import main

main()
