from surestep.cli import app

app(prog_name="surestep")
