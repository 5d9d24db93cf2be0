"""What `import apex` finds in a spawned process, which inherits `sys.path` but not `sys.modules`."""

from surestep.integrations.apex import install

install()
