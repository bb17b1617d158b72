"""A stand-in with the module paths and signatures that the plugin hooks. Modules that no test uses are empty."""

__version__ = "1.2.1"
