from hangdoctor.cli.main import main

main()
