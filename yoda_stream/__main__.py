from yoda_stream.cli import main

main()
