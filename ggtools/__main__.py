from ggtools.cli import main

main(prog_name="ggtools")
