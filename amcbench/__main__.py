from amcbench.cli import main

main(prog_name="amcbench")
