from centernet2.cli import main

main()
