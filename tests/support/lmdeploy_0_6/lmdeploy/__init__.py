"""A stand-in with the module paths and signatures that the plugin hooks, on gloo."""

__version__ = "0.6.4"
