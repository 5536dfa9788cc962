from fastmcl.cli.app import main

main()
