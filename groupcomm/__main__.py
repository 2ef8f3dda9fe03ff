from groupcomm.cli import main

main(prog_name="groupcomm")
