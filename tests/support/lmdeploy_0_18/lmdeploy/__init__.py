"""A stand-in with the module paths and signatures that the plugin hooks, with no model."""

__version__ = "0.18.0"
