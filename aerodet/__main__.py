from aerodet.cli import main

main(prog_name="aerodet")
