from pulse_cli.commands.main import run

run()
