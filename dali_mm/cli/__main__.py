from dali_mm.cli import main

main()
